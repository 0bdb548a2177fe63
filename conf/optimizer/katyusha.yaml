defaults: [/hydra/schema/Katyusha@_here_, _self_]
name: katyusha
_target_: noisebatch.optim.Katyusha
lr: ${if_in:${model.name},linear,null,${default_lr}}
usual_lr: 0.02
convexity: null
round_passes: 1
clip: null
