# The settings and their defaults are the class's own fields.
defaults: [/hydra/schema/PIDController@_here_, _self_]
name: pid
_target_: noisebatch.control.PIDController
