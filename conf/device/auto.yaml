defaults: [/schema/Device@_here_, _self_]
name: auto
precision: 32-true
threads: null
chunk_size: null
