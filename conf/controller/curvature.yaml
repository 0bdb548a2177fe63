defaults: [variance, /hydra/schema/Curvature@_here_, _self_]
name: curvature
_target_: noisebatch.control.curvature.CurvatureController
every: 25
