# @package _global_
# Nothing to tune: give the data, the model and a budget.
defaults:
  - override /optimizer: muon
  - override /controller: auto
  - override /schedule: linear
optimizer:
  lr: budget
  weight_decay: budget
controller:
  batch_size: 32
  coupling: none
noise:
  every: 8
