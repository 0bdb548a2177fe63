defaults: [/hydra/schema/Images@_here_, _self_]
name: digits
_target_: noisebatch.data.sources.digits.load
val_fraction: 0.1
test_fraction: 0.2
split_seed: 0
crop: 0
flip: false
# Each channel's, on a scale of 0 to 1. null: the pretrained model's, or else the training images'.
mean: null
std: null
