# The settings and their defaults are the class's own fields.
defaults: [/hydra/schema/FixedController@_here_, _self_]
name: fixed
_target_: noisebatch.control.FixedController
