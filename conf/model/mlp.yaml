defaults: [/hydra/schema/MLP@_here_, _self_]
name: mlp
_target_: noisebatch.models.mlp.MLP
widths: [1024, 1024]
dropout: 0
