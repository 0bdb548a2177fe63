defaults: [/schema/SGD@_here_, _self_]
name: sgd
_target_: noisebatch.optim.plain.SGD
lr: 0.05
momentum: 0.9
weight_decay: 0
clip: null
