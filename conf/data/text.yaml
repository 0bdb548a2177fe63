# @package _global_
defaults:
  - /hydra/schema/Text@data
  - _self_
  - override /model: transformer
data:
  name: text
  _target_: noisebatch.data.sources.text.load
  path: ???
  context: 64
  encoding: utf-8-sig
  val_fraction: 0.05
  test_fraction: 0.05
  split_seed: 0
