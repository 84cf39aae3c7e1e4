# Classify a diamond's cut, with probabilities.
data:
  train: data/diamonds.csv.gz
  target: cut
  test_fraction: 0.2
model:
  loss: logistic
  solver: nystrom
  n_components: 300
  gamma: 0.05
  alpha: 0.01
output: ../runs/classify
