# The direct solver, for a few thousand rows: here 5% of the table.
data:
  train: data/diamonds.csv.gz
  target: price
  test_fraction: 0.95
model:
  solver: dense
  gamma: 0.05
  alpha: 0.04
output: ../runs/dense
