defaults: [variance, _self_]
name: raw
_target_: noisebatch.control.raw.RawController
