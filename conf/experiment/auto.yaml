# @package _global_
# Nothing to tune: give the data, the model and a budget.
defaults:
  - override /optimizer: muon
  - override /controller: cost
  - override /schedule: linear
default_lr: budget
