"""Cholesky factors of Hessians that may be singular or badly scaled."""

import numpy as np

from noisebatch.linear.compiling import Floats, summing_kernel

MAX_SIZE = 4000
# Relative to each diagonal entry, so that a feature's scale does not matter.
DAMPINGS = (1e-13, 1e-10, 1e-7, 1e-4, 1e-1)


def factoring_cost(size: int) -> float:
    return size**2 * (4 + 0.008 * size)


class Factor:
    """Of one Hessian, or of a stack with one for each output. It overwrites their diagonals."""

    def __init__(self, hessians: Floats) -> None:
        stack = hessians if hessians.ndim == 3 else hessians[None]
        diagonals = np.einsum("kjj->kj", stack)
        undamped = np.where(diagonals > 0, diagonals, 1.0)
        for damping in DAMPINGS:
            diagonals[:] = undamped * (1 + damping)
            try:
                # NumPy's, because SciPy's would wake a second pool of BLAS threads.
                self._lower = np.ascontiguousarray(np.linalg.cholesky(stack))
            except np.linalg.LinAlgError:
                continue
            return
        raise FloatingPointError("the Hessian is not finite")

    def solve(self, vectors: Floats) -> Floats:
        """`vectors` has a column for each Hessian. Rows beyond their size give zeros."""
        solutions = vectors.T.copy()
        _substitute(self._lower, solutions.reshape(len(self._lower), -1))
        return np.ascontiguousarray(solutions.T)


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
