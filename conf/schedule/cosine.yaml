defaults: [linear, _self_]
name: cosine
_target_: noisebatch.training.rates.schedules.Cosine
