defaults: [/hydra/schema/SGD@_here_, _self_]
name: sgd
_target_: noisebatch.optim.SGD
# A linear model takes its rate from the data. The two proven schedules assume no momentum.
lr: ${if_in:${model.name},linear,null,${default_lr}}
usual_lr: 0.05
momentum: ${if_in:${schedule.name},convex strongly_convex,0,${if_in:${model.name},linear,0,0.9}}
weight_decay: 0
average: ${if_in:${schedule.name},convex,true,false}
clip: null
