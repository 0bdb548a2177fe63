defaults: [/hydra/schema/MLP@_here_, _self_]
name: mlp
_target_: noisebatch.models.mlp.MLP
widths: ${if_in:${data.name},table,[256,256],[1024,1024]}
dropout: ${if_in:${data.name},table,0.2,0}
