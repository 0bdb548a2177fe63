# The settings and their defaults are the class's own fields.
defaults: [/hydra/schema/KalmanController@_here_, _self_]
name: kalman
_target_: noisebatch.control.KalmanController
