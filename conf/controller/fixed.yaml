defaults: [variance, _self_]
name: fixed
_target_: noisebatch.control.fixed.FixedController
