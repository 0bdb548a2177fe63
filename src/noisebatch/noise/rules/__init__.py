"""One rule for each layer type: its inputs and output gradients in, its shares out."""

from noisebatch.noise.rules import convolution, embedding, linear, normalization  # noqa: F401
from noisebatch.noise.rules.base import LayerCall as LayerCall
from noisebatch.noise.rules.base import Rule as Rule
from noisebatch.noise.rules.base import register as register
from noisebatch.noise.rules.base import rule_for as rule_for
