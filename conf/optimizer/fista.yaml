defaults: [/hydra/schema/FISTA@_here_, _self_]
name: fista
_target_: noisebatch.optim.FISTA
lr: ${if_in:${model.name},linear,null,${default_lr}}
usual_lr: 0.05
# null: 0.9, or no cap when the batch is the whole training set.
max_momentum: null
clip: null
