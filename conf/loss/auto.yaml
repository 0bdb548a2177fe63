defaults: [/hydra/schema/CustomOrAuto@_here_, _self_]
name: auto
_target_: null
