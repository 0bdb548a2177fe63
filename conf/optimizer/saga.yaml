defaults: [/hydra/schema/SAGA@_here_, _self_]
name: saga
_target_: noisebatch.optim.SAGA
lr: ${if_in:${model.name},linear,null,${default_lr}}
usual_lr: 0.02
momentum: ${if_in:${model.name},linear,0,0.9}
weight_decay: 0
block_size: null
table_gb: 2
clip: null
