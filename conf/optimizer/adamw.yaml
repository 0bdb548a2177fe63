defaults: [/hydra/schema/AdamW@_here_, _self_]
name: adamw
_target_: noisebatch.optim.adamw.AdamW
lr: ${default_lr}
usual_lr: ${if_in:${model.name},timm,0.0001,${if_in:${data.name},table,0.003,0.001}}
betas: [0.9, 0.999]
eps: 1.0e-8
# What the second beta keeps its half-life in, as the batch changes: examples or steps.
half_life: examples
weight_decay: 0.01
clip: null
