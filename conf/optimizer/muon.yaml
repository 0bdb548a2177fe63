defaults: [/hydra/schema/Muon@_here_, _self_]
name: muon
_target_: noisebatch.optim.Muon
# A step's size, relative to the first weights. Both of these also take `budget`.
lr: ${default_lr}
weight_decay: budget
usual_lr: 0.02
momentum: 0.85
betas: [0.9, 0.99]
eps: 1.0e-8
half_life: steps
# Matrices are orthogonalised in parts of at most this many rows. null: whole.
block: 128
clip: null
