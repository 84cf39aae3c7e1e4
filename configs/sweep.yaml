# Four jobs that share two worker processes and the parsed data.
data:
  train: data/diamonds.csv.gz
  target: price
  test_fraction: 0.2
model:
  solver: nystrom
  n_components: 500
sweep:
  model.gamma: [0.02, 0.05]
  model.alpha: [0.01, 1]
cluster: {workers: 2, threads_per_worker: 1, memory_limit: 2GB}
output: ../runs/sweep
