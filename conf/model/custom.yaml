defaults: [/hydra/schema/Custom@_here_, _self_]
name: custom
_target_: ???
