defaults: [/hydra/schema/Download@_here_, _self_]
name: cifar10
_target_: noisebatch.data.sources.downloads.cifar10
path: null
cache: ~/.cache/noisebatch
val_fraction: 0.1
test_fraction: 0
split_seed: 0
crop: 0
flip: false
# Each channel's, on a scale of 0 to 1. null: the pretrained model's, or else the training images'.
mean: null
std: null
