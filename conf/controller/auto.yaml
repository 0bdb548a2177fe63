defaults: [/hydra/schema/Auto@_here_, _self_]
name: auto
_target_: noisebatch.control.auto.AutoController
# time: the most progress a second. steps: the fewest steps that keep the accuracy.
goal: time
# A step's fixed time over the time for one example. null: measure it.
step_cost: null
batch_size: 64
min_batch: 16
max_batch: 4096
smoothing: 0.8
coupling: noise
