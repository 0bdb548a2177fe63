"""One rule for each layer type: its inputs and output gradients in, its shares out."""

from noisebatch.noise.rules import convolution, embedding, linear, normalization
from noisebatch.noise.rules.base import LayerCall, Rule, register, rule_for

__all__ = [
    "LayerCall",
    "Rule",
    "convolution",
    "embedding",
    "linear",
    "normalization",
    "register",
    "rule_for",
]
