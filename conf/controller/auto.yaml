# The settings and their defaults are the class's own fields.
defaults: [/hydra/schema/AutoController@_here_, _self_]
name: auto
_target_: noisebatch.control.AutoController
