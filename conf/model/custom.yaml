defaults: [/hydra/schema/Own@_here_, _self_]
name: custom
_target_: ???
