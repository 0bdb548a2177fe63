defaults: [auto, /hydra/schema/DDP@_here_, _self_]
name: ddp
accelerator: auto
# Ranks on each machine.
devices: 2
num_nodes: 1
