# Linear ridge regression by streamed QR, in one pass.
data:
  train: data/diamonds.csv.gz
  target: price
  test_fraction: 0.2
model:
  solver: primal
  kernel: linear
  standardize: true
  alpha: 1
output: ../runs/primal
