# Random Fourier features. Their memory does not depend on the number of rows.
data:
  train: data/diamonds.csv.gz
  target: price
  test_fraction: 0.2
model:
  solver: random_features
  n_components: 1000
  gamma: 0.05
  alpha: 0.04
  memory_limit: 1GB
output: ../runs/random_features
