"""One rule for each layer type: its inputs and output gradients in, its shares out."""

from noisebatch.noise.rules import convolution, embedding, linear, normalization  # noqa: F401
