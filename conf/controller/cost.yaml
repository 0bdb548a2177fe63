# The settings and their defaults are the class's own fields.
defaults: [/hydra/schema/CostController@_here_, _self_]
name: cost
_target_: noisebatch.control.CostController
