# @package _global_
defaults:
  - /hydra/schema/Table@data
  - _self_
  - override /optimizer: adamw
  - override /schedule: cosine
  - override /model: mlp
data:
  name: table
  _target_: noisebatch.data.sources.table.load
  path: ???
  # A column's name. Without a header, its place from 0, or -1. For an array, also an .npy file.
  target: ???
  val_path: null
  test_path: null
  task: auto
  # Columns to leave out, and columns whose kind is not to be judged from their cells.
  ignore: []
  numeric: []
  categorical: []
  # What stands for a missing value, beside an empty cell.
  missing: [NA, N/A, NaN, nan, "NULL", "null", "?", "#N/A"]
  encoding: utf-8-sig
  header: true
  # point or comma, and whether 01/02/2024 is in February. null: as the file shows, or else refuse.
  decimal: null
  day_first: null
  # Learn real targets in standard deviations.
  scale_targets: true
  val_fraction: 0.1
  test_fraction: 0.1
  split_seed: 0
