controller:
  name: kalman
  _target_: noisebatch.control.kalman.KalmanController
  batch_size: 64
  min_batch: 16
  max_batch: 512
  smoothing: 0.8
  coupling: noise
  C: 16.0
optimizer:
  name: adamw
  _target_: noisebatch.optim.adamw.AdamW
  lr: 0.001
  clip: null
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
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
  _target_: own.Plane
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
model:
  name: custom
  _target_: own.Net
  batch_norm: true
loss:
  name: auto
  _target_: own.SignallingLoss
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
  steps: 8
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
