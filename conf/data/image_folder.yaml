defaults: [/hydra/schema/ImageFolder@_here_, _self_]
name: image_folder
_target_: noisebatch.data.sources.image_folder.load
path: ???
# Whether the folders at the top are `classes` or `splits`. auto refuses where it cannot tell.
layout: auto
# Files and folders to leave out, by their paths within `path`.
ignore: []
# null: the pretrained model's.
image_size: ${if_in:${model.name},timm,null,32}
# How an image becomes square: squash and pad keep all of it, and crop keeps its centre.
fit: squash
# [black, white] for images of more than 8 bits. null: the range of the training images.
levels: null
memory_gb: 4
# A large folder's decoded images are kept here for the next run. null: keep none.
cache: ~/.cache/noisebatch
workers: 2
val_fraction: 0.1
test_fraction: 0.1
split_seed: 0
crop: 0
flip: false
# Each channel's, on a scale of 0 to 1. null: the pretrained model's, or else the training images'.
mean: null
std: null
