# The settings and their defaults are the class's own fields.
defaults: [/hydra/schema/CurvatureController@_here_, _self_]
name: curvature
_target_: noisebatch.control.CurvatureController
