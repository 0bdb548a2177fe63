# The settings and their defaults are the class's own fields.
defaults: [/hydra/schema/RawController@_here_, _self_]
name: raw
_target_: noisebatch.control.RawController
