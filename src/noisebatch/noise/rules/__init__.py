"""One rule for each operation: its inputs and output gradients in, its weights' shares out."""

from noisebatch.noise.rules import (  # noqa: F401
    broadcast,
    convolution,
    dense,
    embedding,
    normalization,
)
