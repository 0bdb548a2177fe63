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
stream_holdout: 512
workers: 0
val_fraction: 0.1
test_fraction: 0.1
split_seed: 0
