"""Kernels over the rows `first` to `last` of a CSR matrix. Indices are unsigned, which spares
Numba's test for negative ones."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from noisebatch.linear.compiling import Floats, Integers, add_row, kernel


class Csr(NamedTuple):
    starts: Integers
    columns: Integers
    values: NDArray[Any]

    @classmethod
    def of(cls, matrix: Any) -> "Csr":
        """Whatever SciPy's index types, kernels see one, and so are compiled once."""
        columns = np.require(matrix.indices, np.int32, ["C", "W"]).view(np.uint32)
        return cls(
            matrix.indptr.astype(np.uint64), columns, np.require(matrix.data, None, ["C", "W"])
        )


@kernel
def multiply(
    rows: Csr, first: int, last: int, classes: int | None, weights: Floats, margins: Floats
) -> None:
    """margins += A weights."""
    starts, columns, values = rows
    for i in range(first, last):
        if classes is None:
            total, flat = 0.0, weights.reshape(-1)
            for p in range(starts[i], starts[i + 1]):
                total += values[p] * flat[columns[p]]
            margins[i, 0] += total
        else:
            for p in range(starts[i], starts[i + 1]):
                add_row(margins, i, values[p], weights, columns[p])


@kernel
def multiply_transposed(
    rows: Csr, first: int, last: int, classes: int | None, slopes: Floats, power: int, sums: Floats
) -> None:
    """sums += Aᵀ slopes, with each entry of A raised to a power of 0, 1 or 2."""
    starts, columns, values = rows
    flat = sums.reshape(-1)
    for i in range(first, last):
        slope = slopes[i, 0]
        for p in range(starts[i], starts[i + 1]):
            value = np.float64(values[p])
            if power != 1:
                value = value * value if power == 2 else np.float64(value != 0)
            if classes is None:
                flat[columns[p]] += value * slope
            else:
                add_row(sums, columns[p], value, slopes, i)


@kernel
def add_gram(
    rows: Csr, factors: Floats, places: Integers, gram: Floats, kept: Integers, entries: Floats
) -> None:
    """Add Σ factor_i a_i a_iᵀ to the lower triangle, where a_i ends in a 1 for the intercept.

    Column j goes to `places[j]`, or nowhere if that is negative. `kept` and `entries` are scratch.
    """
    starts, columns, values = rows
    for i in range(len(factors)):
        if factors[i] == 0:
            continue
        count = 0
        for p in range(starts[i], starts[i + 1]):
            kept[count], entries[count] = places[columns[p]], values[p]
            count += places[columns[p]] >= 0
        kept[count], entries[count] = len(gram) - 1, 1.0
        for a in range(count + 1):
            row, scaled = kept[a], factors[i] * entries[a]
            for b in range(a + 1):
                gram[row, kept[b]] += scaled * entries[b]
