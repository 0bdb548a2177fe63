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
  lr: 0.05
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
  name: custom
  _target_: own.labelled
  val_fraction: 0.1
  test_fraction: 0.1
  split_seed: 0
  path: null
  val: null
  test: null
  task: auto
  num_classes: null
  stream_holdout: 512
  workers: 0
  labels:
  - 0
  - 1
model:
  name: custom
  _target_: own.Pretrained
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
