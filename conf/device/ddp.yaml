defaults: [/hydra/schema/DDP@_here_, _self_]
name: ddp
precision: ${if_in:${model.name},linear,64-true,32-true}
threads: null
chunk_size: null
# Steps that are not measured run the model through torch.compile.
compile: false
# Use only kernels that repeat exactly, which on a GPU are slower.
deterministic: false
accelerator: auto
# Ranks on each machine.
devices: 2
num_nodes: 1
