defaults: [variance, _self_]
name: kalman
_target_: noisebatch.control.kalman.KalmanController
