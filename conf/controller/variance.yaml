# The settings and their defaults are the class's own fields.
defaults: [/hydra/schema/VarianceController@_here_, _self_]
name: variance
_target_: noisebatch.control.VarianceController
