"""Kernels over the rows `first` to `last` of a dense matrix, with a row of weights for each output.

They do what BLAS cannot do without a copy of the matrix: read float32 and add in float64, or
square the entries. They take four rows at a time.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noisebatch.linear.compiling import Floats, Integers, inlined, kernel, summing_kernel
from noisebatch.linear.kernels.sparse_products import raised


@inlined
def _four(i: int, last: int) -> tuple[int, int, int, int]:
    """Past the end, the last row is repeated."""
    return i, min(i + 1, last - 1), min(i + 2, last - 1), min(i + 3, last - 1)


@summing_kernel
def multiply(
    rows: NDArray[Any], first: int, last: int, weights: Floats, power: int | None, margins: Floats
) -> None:
    """margins = A weightsᵀ + the intercept, which is the weights' last column."""
    features = rows.shape[1]
    for i in range(first, last, 4):
        a, b, c, d = _four(i, last)
        for k in range(len(weights)):
            sum_a = sum_b = sum_c = sum_d = np.float64(weights[k, features])
            for j in range(features):
                sum_a += raised(rows[a, j], power) * weights[k, j]
                sum_b += raised(rows[b, j], power) * weights[k, j]
                sum_c += raised(rows[c, j], power) * weights[k, j]
                sum_d += raised(rows[d, j], power) * weights[k, j]
            margins[a, k], margins[b, k], margins[c, k], margins[d, k] = sum_a, sum_b, sum_c, sum_d


@summing_kernel
def multiply_transposed(
    rows: NDArray[Any], first: int, last: int, slopes: Floats, power: int | None, sums: Floats
) -> None:
    """sums += slopesᵀ A."""
    for i in range(first, last, 4):
        a, b, c, d = _four(i, last)
        for k in range(len(sums)):
            of_a, of_b = slopes[a, k], slopes[b, k] * (b > a)
            of_c, of_d = slopes[c, k] * (c > b), slopes[d, k] * (d > c)
            for j in range(rows.shape[1]):
                total = sums[k, j] + of_a * raised(rows[a, j], power)
                total += of_b * raised(rows[b, j], power) + of_c * raised(rows[c, j], power)
                sums[k, j] = total + of_d * raised(rows[d, j], power)


@kernel
def scale_rows(
    rows: NDArray[Any], examples: Integers, features: Integers, factors: Floats, out: Floats
) -> None:
    """Fill `out` with these examples' features and then a 1, times the roots of their factors."""
    for t in range(len(out)):
        i = np.uintp(examples[t])
        out[t, len(features)] = root = math.sqrt(factors[i])
        if len(features) == rows.shape[1]:  # which becomes vector instructions
            for j in range(len(features)):
                out[t, j] = root * rows[i, j]
        else:
            for j in range(len(features)):
                out[t, j] = root * rows[i, np.uintp(features[j])]


@kernel
def copy_columns(rows: NDArray[Any], features: Integers, out: Floats) -> None:
    """`out` gets a row for each of these columns, a cache line at a time."""
    for first in range(0, len(rows), 16):
        for c in range(len(features)):
            j = np.uintp(features[c])
            for i in range(first, min(first + 16, len(rows))):
                out[c, np.uintp(i)] = rows[np.uintp(i), j]


@summing_kernel
def sum_rows(rows: Floats, sums: Floats) -> None:
    """NumPy's sum is slow along this axis."""
    for k in range(len(sums)):
        sums[k] = 0.0
    for first in range(0, len(rows), 256):
        for k in range(len(sums)):
            total = 0.0
            for i in range(first, min(first + 256, len(rows))):
                total += rows[np.uintp(i), k]
            sums[k] += total
