defaults: [/hydra/schema/OwnOrAuto@_here_, _self_]
name: auto
_target_: null
