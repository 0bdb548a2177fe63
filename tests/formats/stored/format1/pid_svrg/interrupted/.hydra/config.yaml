controller:
  name: pid
  _target_: noisebatch.control.pid.PIDController
  batch_size: 64
  min_batch: 16
  max_batch: 512
  smoothing: 0.8
  coupling: none
  C: 16.0
  kp: 0.02
  ki: 0.028
  kd: 0.005
optimizer:
  name: svrg
  _target_: noisebatch.optim.SVRG
  lr: 0.02
  clip: null
  momentum: 0.9
  weight_decay: 0.0
  iterate: last
  alpha: 1.0
  final_alpha: 0.5
  round_passes: 2.0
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
