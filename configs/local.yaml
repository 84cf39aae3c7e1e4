# The learned kernel on the local solver, within a time limit. Its memory does not depend on the number of rows.
data:
  train: data/diamonds.csv.gz
  target: price
  test_fraction: 0.2
model:
  kernel: learned
  solver: local
  time_limit: 1m
  memory_limit: 1GB
output: ../runs/local
