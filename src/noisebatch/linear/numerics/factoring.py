"""Cholesky factors of Hessians that may be singular or badly scaled."""

import numpy as np
from scipy.linalg import lapack

from noisebatch.linear.compiling import Floats

MAX_SIZE = 4000
# Relative to each diagonal entry, so that a feature's scale does not matter.
DAMPINGS = (1e-13, 1e-10, 1e-7, 1e-4, 1e-1)


def factoring_cost(size: int) -> float:
    return size**2 * (4 + 0.008 * size)


class Factor:
    def __init__(self, hessian: Floats) -> None:
        diagonal = hessian.diagonal()
        diagonal = np.where(diagonal > 0, diagonal, 1)
        for damping in DAMPINGS:
            damped = hessian.copy()
            damped.flat[:: len(damped) + 1] = diagonal * (1 + damping)
            try:
                # NumPy's, because SciPy's would wake a second pool of BLAS threads.
                self._upper = np.linalg.cholesky(damped).T
            except np.linalg.LinAlgError:
                continue
            return
        raise FloatingPointError("the Hessian is not finite")

    def solve(self, vector: Floats) -> Floats:
        solution: Floats = lapack.dpotrs(self._upper, vector)[0]
        return solution
