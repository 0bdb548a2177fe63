defaults: [/hydra/schema/Linear@_here_, _self_]
name: linear
_target_: noisebatch.models.linear.Linear
bias: true
