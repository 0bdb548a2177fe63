"""Cholesky factors of Hessians that may be singular or badly scaled."""

import math
from contextlib import suppress

import numpy as np

from noisebatch.linear.compiling import Floats, kernel, summing_kernel

MAX_SIZE = 4000
SMALL = 100  # up to this size, calling LAPACK costs more than it saves
# Relative to each diagonal entry, so that a feature's scale does not matter.
DAMPINGS = (1e-13, 1e-10, 1e-7, 1e-4, 1e-1)


def factoring_cost(size: int) -> float:
    return size**2 * (4 + 0.008 * size)


class Factor:
    """Of one Hessian, or of a stack with one for each output."""

    def __init__(self, hessians: Floats) -> None:
        stack = hessians if hessians.ndim == 3 else hessians[None]
        for damping in DAMPINGS:
            self._lower = stack.copy()
            _damp(self._lower, damping)
            if stack.shape[1] <= SMALL:
                if _factor_in_place(self._lower):
                    return
                continue
            with suppress(np.linalg.LinAlgError):
                # NumPy's, because SciPy's would wake a second pool of BLAS threads.
                self._lower = np.ascontiguousarray(np.linalg.cholesky(self._lower))
                return
        raise FloatingPointError("the Hessian is not finite")

    def solve(self, vectors: Floats) -> Floats:
        """`vectors` has a column for each Hessian. Rows beyond their size give zeros."""
        solutions = vectors.T.copy()
        _substitute(self._lower, solutions.reshape(len(self._lower), -1))
        return np.ascontiguousarray(solutions.T)


@kernel
def _damp(stack: Floats, damping: float) -> None:
    for k in range(len(stack)):
        for j in range(stack.shape[1]):
            stack[k, j, j] = stack[k, j, j] * (1 + damping) if stack[k, j, j] > 0 else 1.0


@summing_kernel
def _factor_in_place(stack: Floats) -> bool:
    """Into the lower triangles. False if a matrix is not positive definite."""
    for k in range(len(stack)):
        for i in range(stack.shape[1]):
            for j in range(i + 1):
                rest = stack[k, i, j]
                for before in range(j):
                    rest -= stack[k, i, before] * stack[k, j, before]
                if j == i and not rest > 0:
                    return False
                stack[k, i, j] = math.sqrt(rest) if j == i else rest / stack[k, j, j]
    return True


@summing_kernel
def _substitute(lower: Floats, x: Floats) -> None:
    size = lower.shape[1]
    for k in range(len(x)):
        for i in range(size):
            known = 0.0
            for j in range(i):
                known += lower[k, i, j] * x[k, j]
            x[k, i] = (x[k, i] - known) / lower[k, i, i]
        for i in range(size - 1, -1, -1):
            x[k, i] = value = x[k, i] / lower[k, i, i]
            for j in range(i):
                x[k, j] -= value * lower[k, i, j]
        for i in range(size, x.shape[1]):
            x[k, i] = 0.0
