defaults: [variance, /hydra/schema/PID@_here_, _self_]
name: pid
_target_: noisebatch.control.pid.PIDController
kp: 0.02
ki: 0.028
kd: 0.005
