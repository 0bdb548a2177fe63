controller:
  name: kalman
  _target_: noisebatch.control.kalman.KalmanController
  batch_size: 64
  min_batch: 16
  max_batch: 512
  smoothing: 0.8
  coupling: none
  C: 16.0
optimizer:
  name: fista
  _target_: noisebatch.optim.FISTA
  lr: 0.05
  clip: null
  max_momentum: null
schedule:
  name: linear
  _target_: noisebatch.training.schedules.Linear
  warmup: 0.05
  final: 0.0
device:
  name: cpu
  precision: '64'
  threads: null
  chunk_size: null
data:
  name: digits
  _target_: noisebatch.data.digits.load
  val_fraction: 0.1
  test_fraction: 0.2
  split_seed: 0
  crop: 0
  flip: false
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
  steps: 16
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
