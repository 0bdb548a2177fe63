defaults: [/hydra/schema/CNN@_here_, _self_]
name: cnn
_target_: noisebatch.models.cnn.CNN
widths: [32, 64, 128]
hidden: 256
dropout: 0
