# Learn a length scale for each feature, then choose the penalty on held-out rows.
data:
  train: data/diamonds.csv.gz
  target: price
  test_fraction: 0.2
model:
  kernel: matern
  solver: nystrom
  n_components: 1000
tune:
  length_scale: per_feature
output: ../runs/tuned
