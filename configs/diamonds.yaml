# The demo: an exact model of 43,152 diamonds' prices. Its kernel matrix would take 15 GB.
data:
  train: data/diamonds.csv.gz
  target: price
  test_fraction: 0.2
model:
  kernel: rbf
  gamma: 0.05
  lam: 1e-6
  solver: cg
  memory_limit: 2GB
output: ../runs/diamonds
