"""Drop the empty columns of a wide sparse matrix, so that work and memory follow its entries."""

from typing import Any

import numpy as np
from scipy import sparse

from noisebatch.linear.compiling import Integers, kernel

Kept = Integers | slice
ENTRIES_PER_FEATURE = 4  # with more, the weights cost too little beside the rows to be worth a pass


def compacted(matrix: Any, outputs: int) -> tuple[Any, Kept]:
    """The matrix to fit, and which of the given columns it has.

    They come in the order of their first use, which puts a row's rare features side by side.
    """
    if not sparse.issparse(matrix) or matrix.nnz >= ENTRIES_PER_FEATURE * matrix.shape[1] * outputs:
        return matrix, slice(None)
    given = np.require(matrix.indices[: matrix.nnz], np.int32, ["C", "W"])
    indices, kept = np.empty_like(given), np.zeros(len(given) + 1, np.int32)
    count = max(_renumber(given, np.zeros(matrix.shape[1], np.int32), indices, kept), 1)
    parts = (matrix.data[: matrix.nnz], indices, matrix.indptr)
    return sparse.csr_array(parts, (matrix.shape[0], count)), kept[:count]


@kernel
def _renumber(given: Integers, numbers: Integers, indices: Integers, kept: Integers) -> int:
    """`numbers` counts from 1, so that it can start as zeros, which take no memory until used."""
    count = 0
    for p in range(len(given)):
        column = np.uintp(given[p])
        kept[count], new = column, numbers[column] == 0
        count += new
        numbers[column] += new * count
        indices[p] = numbers[column] - 1
    return count
