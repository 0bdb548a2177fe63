defaults: [/hydra/schema/ResNet@_here_, _self_]
name: resnet
_target_: noisebatch.models.resnet.ResNet
widths: [16, 32, 64]
blocks: 1
