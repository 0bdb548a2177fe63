defaults: [/hydra/schema/SVRG@_here_, _self_]
name: svrg
_target_: noisebatch.optim.SVRG
lr: ${if_in:${model.name},linear,null,${default_lr}}
usual_lr: 0.02
momentum: ${if_in:${model.name},linear,0,0.9}
weight_decay: 0
iterate: last
alpha: 1
final_alpha: null
round_passes: 1
clip: null
