defaults: [/hydra/schema/Schedule@_here_, _self_]
name: constant
_target_: noisebatch.training.rates.schedules.Constant
warmup: 0
