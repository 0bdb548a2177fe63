defaults: [/hydra/schema/Device@_here_, _self_]
name: auto
precision: ${if_in:${model.name},linear,64-true,32-true}
threads: null
chunk_size: null
