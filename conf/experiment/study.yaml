# @package _global_
# The reference study. Its model, optimizer, bounds and 300 steps are the defaults.
defaults:
  - override /data: cifar10
default_lr: usual
evaluation:
  examples: all
