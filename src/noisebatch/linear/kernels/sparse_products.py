"""Kernels over the rows `first` to `last` of a CSR matrix. Indices are unsigned, which spares
Numba's test for negative ones."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from noisebatch.linear.compiling import Floats, Integers, inlined, kernel
from noisebatch.linear.kernels.instructions import LANES, load, prefetch, store

AHEAD = 12  # entries between asking for a row of weights and using it


class Csr(NamedTuple):
    starts: Integers
    columns: Integers
    values: NDArray[Any]

    @classmethod
    def of(cls, matrix: Any) -> Csr:
        """Whatever SciPy's index types, kernels see one, and so are compiled once."""
        columns = np.require(matrix.indices, np.int32, ["C", "W"]).view(np.uint32)
        return cls(
            matrix.indptr.astype(np.uint64), columns, np.require(matrix.data, None, ["C", "W"])
        )


@inlined
def raised(entry: Any, power: int | None) -> Any:
    """A power of None leaves the entry as it is, 2 squares it, and 0 marks a non-zero."""
    value = np.float64(entry)
    if power is None:
        return value
    return value * value if power == 2 else np.float64(value != 0)


@inlined
def prefetch_row(array: Floats, columns: Integers, entry: Any) -> None:
    """Ask for the row of `array` that this entry's column names."""
    row = columns[min(len(columns) - 1, entry)]
    for k in range(0, array.shape[1], 8):
        prefetch(array, np.intp(row) * array.shape[1] + k)


@inlined
def row_times(
    rows: Csr, i: int, weights: Floats, k: int, classes: int | None, power: int | None
) -> Any:
    """Row i's margin, or its margins for the lane of outputs from k on."""
    starts, columns, values = rows
    width = 1 if classes is None else weights.shape[1]
    p, end = np.intp(starts[i]), np.intp(starts[i + 1])
    # Two sums, so that an addition need not wait for the one before.
    even = load(weights, (len(weights) - 1) * width + k, classes)
    odd = even - even
    while p + 1 < end:
        one, other = np.uintp(p), np.uintp(p + 1)
        even = even + raised(values[one], power) * load(weights, columns[one] * width + k, classes)
        odd = odd + raised(values[other], power) * load(
            weights, columns[other] * width + k, classes
        )
        p += 2
    if p < end:
        odd = odd + raised(values[p], power) * load(weights, columns[p] * width + k, classes)
    return even + odd


@inlined
def _add_row(target: Floats, row: int, factor: float, source: Floats, source_row: int) -> None:
    """target[row] += factor * source[source_row]."""
    width = target.shape[1]
    to, of, whole = np.intp(row) * width, np.intp(source_row) * width, width & -LANES
    for k in range(0, whole, LANES):
        store(target, to + k, load(target, to + k, width) + factor * load(source, of + k, width))
    for k in range(whole, width):
        store(target, to + k, load(target, to + k, None) + factor * load(source, of + k, None))


@kernel
def multiply(
    rows: Csr,
    first: int,
    last: int,
    classes: int | None,
    weights: Floats,
    power: int | None,
    margins: Floats,
) -> None:
    """margins = A weights + the intercept, which is the weights' last row."""
    starts, columns, values = rows
    for i in range(first, last):
        if classes is None:
            margins[i, 0] = row_times(rows, i, weights, 0, None, power)
        else:
            for k in range(classes):
                margins[i, k] = weights[-1, k]
            for p in range(starts[i], starts[i + 1]):
                prefetch_row(weights, columns, np.intp(p) + AHEAD)
                _add_row(margins, i, raised(values[p], power), weights, columns[p])


@kernel
def multiply_transposed(
    rows: Csr,
    first: int,
    last: int,
    classes: int | None,
    slopes: Floats,
    power: int | None,
    sums: Floats,
) -> None:
    """sums += Aᵀ slopes."""
    starts, columns, values = rows
    for i in range(first, last):
        slope = slopes[i, 0]
        for p in range(starts[i], starts[i + 1]):
            value = raised(values[p], power)
            if classes is None:
                store(sums, columns[p], load(sums, columns[p], None) + value * slope)
            else:
                prefetch_row(sums, columns, np.intp(p) + AHEAD)
                _add_row(sums, columns[p], value, slopes, i)


@kernel
def count_columns(rows: Csr, lengths: Integers) -> None:
    """The last is the intercept's."""
    for p in range(rows.starts[-1]):
        lengths[rows.columns[p]] += 1
    lengths[-1] = len(rows.starts) - 1


@kernel
def transpose(rows: Csr, ends: Integers, out: Csr) -> None:
    """`out` gets a row for each column, and then a row of ones. `ends` comes as their starts."""
    for i in range(len(rows.starts) - 1):
        for p in range(rows.starts[i], rows.starts[i + 1]):
            j = rows.columns[p]
            out.columns[ends[j]], out.values[ends[j]] = i, rows.values[p]
            ends[j] += np.uint64(1)
        last = np.intp(ends[-2]) + i
        out.columns[last], out.values[last] = i, 1.0


@kernel
def add_gram(
    rows: Csr,
    first: int,
    last: int,
    factors: Floats,
    places: Integers,
    gram: Floats,
    kept: Integers,
    entries: Floats,
) -> None:
    """Add Σ factor_i a_i a_iᵀ, where a_i ends in a 1 for the intercept. Each pair of columns is
    added on one side of the diagonal only.

    Column j goes to `places[j]`, or nowhere if that is negative. `kept` and `entries` are scratch.
    """
    starts, columns, values = rows
    for i in range(first, last):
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
