"""Matrices with their singular values brought near 1, by Newton–Schulz steps."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from noisebatch.tensors.device import full_precision, on_host
from noisebatch.tensors.norms import widen

# Five steps of s ← a s + b s³ + c s⁵ take any s from 0.002 to 1 into 0.68 to 1.21 (Jordan et al.).
A, B, C, STEPS = 3.4445, -4.7750, 2.0315, 5
OBLONG = 1.5  # from here on, it is cheaper to take the steps on the Gram matrix
TINY = 1e-30


def orthogonalized(matrix: Tensor, block: int | None = None) -> Tensor:
    """UVᵀ of the matrix USVᵀ, roughly.

    Args:
        block: cut the shorter side into even parts of at most this length, and treat each apart.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T, block).T
    height, width = matrix.shape
    count = math.ceil(height / (block or height))
    rows = functional.pad(matrix, (0, 0, 0, -height % count)) if height % count else matrix
    parts = widen(rows).unflatten(0, (count, -1))
    sizes = torch.linalg.vector_norm(parts, dim=(1, 2), keepdim=True)
    with full_precision(matrix):
        parts = parts / sizes.clamp_(min=TINY)
        if not on_host(parts):
            parts = _directly(parts.bfloat16() if parts.is_cuda else parts)
        else:  # few CPUs multiply bfloat16, and the Gram matrix needs all of 32 bits
            parts = _by_gram(parts) if width > OBLONG * parts.shape[1] else _directly(parts)
    return parts.flatten(0, 1)[:height].to(matrix.dtype)


def _factor(gram: Tensor) -> Tensor:
    """What one step multiplies the matrix by."""
    factor = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
    factor.diagonal(dim1=1, dim2=2).add_(A)
    return factor


def _directly(parts: Tensor) -> Tensor:
    for _ in range(STEPS):
        parts = _factor(parts @ parts.mT) @ parts
    return parts


def _by_gram(parts: Tensor) -> Tensor:
    gram = parts @ parts.mT
    total = factor = _factor(gram)
    for _ in range(STEPS - 1):
        gram = factor @ gram @ factor
        factor = _factor(gram)
        total = factor @ total
    return total @ parts
