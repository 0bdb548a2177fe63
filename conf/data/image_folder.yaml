defaults: [/hydra/schema/ImageFolder@_here_, _self_]
name: image_folder
_target_: noisebatch.data.sources.image_folder.load
path: ???
image_size: 32
memory_gb: 4
# A large folder's decoded images are kept here for the next run. null: keep none.
cache: ~/.cache/noisebatch
workers: 2
val_fraction: 0.1
test_fraction: 0.1
split_seed: 0
crop: 0
flip: false
