"""Matrices with their singular values evened out, by Newton–Schulz steps on their Gram matrices."""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn import functional

from noisebatch.tensors.device import full_precision
from noisebatch.tensors.norms import widen

# Each step is s ← a s + b s³ + c s⁵ (Jordan et al. 2024). Three take any s from 0.02 to 1 into
# 0.68 to 1.21, and train as well as five.
A, B, C, STEPS = 3.4445, -4.7750, 2.0315, 3
TINY = 1e-30


def orthogonalized(matrix: Tensor, block: int | None = None) -> Tensor:
    """UVᵀ of the matrix USVᵀ, roughly. It stays in 32 bits, as few CPUs can multiply 16.

    Args:
        block: cut the shorter side into even parts of at most this length, and treat each apart.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T, block).T
    count = math.ceil((height := len(matrix)) / (block or height))
    rows = functional.pad(matrix, (0, 0, 0, -height % count)) if height % count else matrix
    parts = widen(rows).unflatten(0, (count, -1))
    with full_precision(matrix):
        parts = parts / _sizes(parts)
        gram = parts @ parts.mT
        gram /= (sizes := _sizes(gram))  # a closer bound on the largest singular value
        total = factor = _factor(gram)
        for _ in range(STEPS - 1):
            gram = factor @ gram @ factor
            factor = _factor(gram)
            total = factor @ total
        evened: Tensor = (total * sizes.rsqrt()) @ parts
    return evened.flatten(0, 1)[:height].to(matrix.dtype)


def _sizes(parts: Tensor) -> Tensor:
    sizes: Tensor = vector_norm(parts, dim=(1, 2), keepdim=True)
    return sizes.clamp_(min=TINY)


def _factor(gram: Tensor) -> Tensor:
    """What one step multiplies the matrix by."""
    factor = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
    factor.diagonal(dim1=1, dim2=2).add_(A)
    return factor
