defaults: [/hydra/schema/SAM@_here_, _self_]
name: sam
_target_: noisebatch.optim.SAM
lr: ${if_in:${model.name},linear,null,${default_lr}}
usual_lr: 0.05
momentum: ${if_in:${model.name},linear,0,0.9}
weight_decay: 0
rho: 0.05
clip: null
