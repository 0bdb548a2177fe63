defaults: [/hydra/schema/CustomData@_here_, _self_]
name: custom
_target_: ???
path: null
val: null
test: null
task: auto
num_classes: null
# For a model or a loss that deals with NaN and infinity itself.
allow_nan: false
# Makes a batch of a list of examples: a function's name, or a _target_ with its arguments.
collate_fn: null
# For examples that are dicts. null: whichever of label, labels, target, targets and y they have.
target_key: null
ignore_keys: []
# Learn real targets in standard deviations. null: for a built-in network with its usual loss.
scale_targets: null
stream_holdout: 512
workers: 0
val_fraction: 0.1
test_fraction: 0.1
split_seed: 0
