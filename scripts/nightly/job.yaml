data:
  train: orders
  target: minutes
  exclude: [dt]
  filter: [[dt, "<", "{yesterday}"]]  # yesterday's orders are kept to judge the model
  last: {dt: 60d}
model:
  kernel:
    from: runs/*                      # the night before's, if there is one
  effort: fast
output: runs/{date}
