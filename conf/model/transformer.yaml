defaults: [/hydra/schema/Transformer@_here_, _self_]
name: transformer
_target_: noisebatch.models.transformer.Transformer
width: 128
depth: 2
heads: 4
dropout: 0
