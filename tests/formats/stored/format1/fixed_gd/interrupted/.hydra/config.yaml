controller:
  name: fixed
  _target_: noisebatch.control.fixed.FixedController
  batch_size: 64
  min_batch: 16
  max_batch: 512
  smoothing: 0.8
  coupling: none
  C: 100.0
optimizer:
  name: gd
  _target_: noisebatch.optim.GD
  lr: null
  clip: null
  momentum: 0.0
  weight_decay: 0.0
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
  name: digits
  _target_: noisebatch.data.digits.load
  val_fraction: 0.1
  test_fraction: 0.2
  split_seed: 0
  crop: 0
  flip: false
model:
  name: linear
  _target_: noisebatch.models.linear.Linear
  bias: true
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
  l1: 0.001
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
