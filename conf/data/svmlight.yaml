# @package _global_
defaults:
  - /hydra/schema/Svmlight@data
  - _self_
  - override /model: linear
data:
  name: svmlight
  _target_: noisebatch.data.sources.sparse.load
  path: ???
  val_path: null
  test_path: null
  task: auto
  # Refuse a held-out file that seems to number its features otherwise than the training file.
  check_indices: true
  # Learn real targets in standard deviations. null: for a built-in network with its usual loss.
  scale_targets: null
  val_fraction: 0
  test_fraction: 0
  split_seed: 0
