defaults: [/hydra/schema/ConvexSchedule@_here_, _self_]
name: convex
_target_: noisebatch.training.rates.schedules.Convex
radius: null
gradient_bound: null
variance: null
