# The exact iterative solver, with its kernel tiles stored in Zarr (7.6 GB of scratch disk).
data:
  train: data/diamonds.csv.gz
  target: price
  test_fraction: 0.2
model:
  solver: cg
  tiles: zarr
  gamma: 0.05
  alpha: 0.04
  memory_limit: 2GB
output: ../runs/cg
