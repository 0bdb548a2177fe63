defaults: [/hydra/schema/Controller@_here_, _self_]
name: variance
_target_: noisebatch.control.variance.VarianceController
C: 100
batch_size: 64
min_batch: 16
max_batch: 512
smoothing: 0.8
# How the learning rate follows the batch: none, linear, sqrt or noise.
coupling: none
