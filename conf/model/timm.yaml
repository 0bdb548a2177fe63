# @package _global_
# Fine-tuning: a small steady batch, and a rate that does not wash the weights out.
defaults:
  - /hydra/schema/Timm@model
  - _self_
  - override /controller: fixed
  - override /optimizer: adamw
  - override /schedule: cosine
model:
  name: timm
  _target_: noisebatch.models.pretrained.timm_model
  arch: resnet18.a1_in1k
  pretrained: true
  # The statistics of a few new images would shift the features that the weights were made for.
  freeze_batch_norm: ${.pretrained}
controller:
  batch_size: 32
