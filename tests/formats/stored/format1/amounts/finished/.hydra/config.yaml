controller:
  name: variance
  _target_: noisebatch.control.variance.VarianceController
  batch_size: 64
  min_batch: 16
  max_batch: 512
  smoothing: 0.8
  coupling: none
  C: 100.0
optimizer:
  name: sgd
  _target_: noisebatch.optim.SGD
  lr: 0.001
  clip: null
  momentum: 0.9
  weight_decay: 0.0
  average: false
schedule:
  name: constant
  _target_: noisebatch.training.schedules.Constant
  warmup: 0.0
device:
  name: cpu
  precision: '64'
  threads: null
  chunk_size: null
data:
  name: svmlight
  _target_: noisebatch.data.sparse.load
  val_fraction: 0.2
  test_fraction: 0.0
  split_seed: 0
  path: runs/rows.svm
  val_path: null
  test_path: null
  task: auto
model:
  name: mlp
  _target_: noisebatch.models.mlp.MLP
  widths:
  - 4
  dropout: 0.0
loss:
  name: auto
  _target_: null
metric:
  name: auto
  _target_: null
noise:
  micro_batch: 16
  engine: auto
  every: null
  per_layer: false
penalty:
  l2: 0.0
  l1: 0.0
budget:
  steps: 10
  samples: null
  epochs: null
  grad_evals: null
  seconds: null
checkpoint:
  every_steps: 100
evaluation:
  times: 2
seed: 0
resume: null
progress_bar: false
