# @package _global_
# The reference study's best accuracy, from 40% of its examples.
defaults:
  - override /data: cifar10
  - override /controller: auto
  - override /schedule: linear
controller:
  batch_size: 16
optimizer:
  lr: 0.01
budget:
  samples: 61440
