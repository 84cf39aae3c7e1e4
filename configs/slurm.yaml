# The demo on SLURM. It needs the jobqueue extra, your own queue's name, and an output that all nodes see.
data:
  train: data/diamonds.csv.gz
  target: price
  test_fraction: 0.2
model:
  solver: cg
  gamma: 0.05
  lam: 1e-6
cluster:
  class: dask_jobqueue.SLURMCluster
  workers: 20
  wait: 30m
  options:
    queue: normal
    cores: 8
    processes: 1
    memory: 16GB
    walltime: "02:00:00"
output: ../runs/slurm
