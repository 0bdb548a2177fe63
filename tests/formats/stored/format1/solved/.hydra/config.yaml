data:
  path: rows.svm
  test_path: null
  task: auto
model:
  bias: true
penalty:
  l2: 0.25
  l1: 0.0
solver: auto
tol: 1.0e-08
max_iter: 1000
seed: 0
progress_bar: true
