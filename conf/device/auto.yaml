defaults: [/hydra/schema/Device@_here_, _self_]
name: auto
precision: ${if_in:${model.name},linear,64-true,32-true}
threads: null
chunk_size: null
# Steps that are not measured run the model through torch.compile.
compile: false
# Use only kernels that repeat exactly, which on a GPU are slower.
deterministic: false
