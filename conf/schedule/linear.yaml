defaults: [/hydra/schema/DecayingSchedule@_here_, _self_]
name: linear
_target_: noisebatch.training.rates.schedules.Linear
warmup: 0.05
final: 0
