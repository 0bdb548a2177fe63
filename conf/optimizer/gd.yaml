# @package _global_
defaults:
  - /hydra/schema/Momentum@optimizer
  - _self_
  - override /controller: fixed
optimizer:
  name: gd
  _target_: noisebatch.optim.GD
  lr: ${if_in:${model.name},linear,null,${default_lr}}
  usual_lr: 0.05
  momentum: ${if_in:${model.name},linear,0,0.9}
  weight_decay: 0
  clip: null
