defaults: [/hydra/schema/StronglyConvexSchedule@_here_, _self_]
name: strongly_convex
_target_: noisebatch.training.rates.schedules.StronglyConvex
smoothness: null
convexity: null
