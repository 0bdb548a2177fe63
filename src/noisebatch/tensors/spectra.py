"""Whether a model's weights have been trained, from the spectra of its matrices."""

import math

import torch
from torch import Tensor, nn

from noisebatch.tensors.norms import widen

SIDE, SHORTEST_SIDE = 256, 8
TRAINED = 1.3  # random matrices stay within about 1.1, and pretrained ones lie at 1.5 to 5


def looks_trained(model: nn.Module) -> bool:
    """Whether most of the weights are in matrices that are too structured to be random."""
    votes = 0
    for weight in model.parameters():
        if weight.ndim > 1 and weight.is_floating_point():
            corner = widen(weight.detach()[:SIDE].flatten(1)[:, : 4 * SIDE]).cpu()
            if min(corner.shape) >= SHORTEST_SIDE and corner.any() and corner.isfinite().all():
                votes += weight.numel() * (1 if structure(corner) > TRAINED else -1)
    return votes > 0


def structure(matrix: Tensor) -> float:
    """The largest singular value, over that of a large random matrix with the same RMS."""
    edge = matrix.square().mean().sqrt() * sum(map(math.sqrt, matrix.shape))
    return float(torch.linalg.matrix_norm(matrix, 2) / edge)
