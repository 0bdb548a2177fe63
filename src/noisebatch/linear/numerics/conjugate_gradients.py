"""Preconditioned conjugate gradients."""

from collections.abc import Callable

import numpy as np

from noisebatch.linear.compiling import Floats, kernel
from noisebatch.linear.objective.penalty import inner

Operator = Callable[[Floats], Floats]


@kernel
def _blend(keep: float, target: Floats, add: float, source: Floats) -> None:
    for i in range(len(target)):
        target[i] = keep * target[i] + add * source[i]


def blend(keep: float, target: Floats, add: float, source: Floats) -> None:
    """target ← keep · target + add · source, in one sweep. The target must be C-ordered."""
    _blend(keep, target.reshape(-1), add, source.ravel())


def conjugate_gradients(
    product: Operator, precondition: Operator, gradient: Floats, reduction: float, limit: int
) -> tuple[Floats, int]:
    """Minimise gᵀx + ½ xᵀHx until the residual has shrunk by `reduction`, or for `limit` products.

    Returns x and the number of products.
    """
    solution, residual = np.zeros(gradient.shape), -np.ascontiguousarray(gradient)
    direction = np.array(precondition(residual), order="C")
    size = inner(residual, direction)
    goal, count = reduction**2 * size, 0
    while size > goal and count < limit:
        hessian_product = product(direction)
        count += 1
        curvature = inner(direction, hessian_product)
        if not curvature > 0:
            return (solution if count > 1 else direction), count
        blend(1.0, solution, size / curvature, direction)
        blend(1.0, residual, -size / curvature, hessian_product)
        corrected = precondition(residual)
        previous, size = size, inner(residual, corrected)
        blend(size / previous, direction, 1.0, corrected)
    return solution, count
