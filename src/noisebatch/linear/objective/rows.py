"""The data matrix A, dense or sparse, behind one set of products.

Weights have a row for each feature and a last row for the intercept, and are always float64. The
data keeps its own precision.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, reduce
from itertools import pairwise
from typing import Any, cast

import numba
import numpy as np
from scipy import sparse

from noisebatch.linear.compiling import Floats, Integers
from noisebatch.linear.kernels import dense_products, sparse_products
from noisebatch.linear.kernels.sparse_products import Csr
from noisebatch.linear.objective.penalty import inner

SLAB = 2**20  # entries of a dense matrix that are scaled at a time
SAMPLE = 128
LONG_ROW = 100  # entries; on shorter rows BLAS is slower than the kernels
THREADS: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
WORTH_A_THREAD = 5e5  # nanoseconds


class Rows(ABC):
    """Costs are rough nanoseconds. Only their ratios matter, and only to speed."""

    entry_cost: float  # of reading an entry of `columns`

    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix
        self.examples: int = matrix.shape[0]
        self.features: int = matrix.shape[1]

    def times(self, weights: Floats, power: int | None = None) -> Floats:
        """The margins AW + b. A power of 2 squares A's entries, and 0 marks its non-zeros."""
        margins, laid_out = np.empty((self.examples, weights.shape[1])), self.laid_out(weights)
        self._on_threads(
            lambda *span: self._multiply(*span, laid_out, power, margins),
            self.product_cost(weights.shape[1]),
            weights.size,
        )
        return margins

    def transposed(self, slopes: Floats, power: int | None = None) -> Floats:
        """Aᵀ slopes, and then the slopes' sum."""
        outputs = slopes.shape[1]

        def work(first: int, last: int) -> Floats:
            own = self.laid_out(np.zeros((self.features + 1, outputs)))
            self._multiply_transposed(first, last, slopes, power, own)
            return own

        parts = self._on_threads(work, self.product_cost(outputs), self.features * outputs)
        sums = self.laid_out(reduce(operator.iadd, parts))
        dense_products.sum_rows(slopes, sums[-1])
        return sums

    def _on_threads[Result](
        self, work: Callable[[int, int], Result], cost: float, own_entries: int
    ) -> list[Result]:
        """Run `work` on stretches of rows. Numba's own threads are unsafe across forks.

        Each thread must also go through an array of `own_entries`, however few its rows.
        """
        threads = min(THREADS, int(cost / (WORTH_A_THREAD + own_entries)))
        if threads < 2:
            return [work(0, self.examples)]
        edges = [self.examples * thread // threads for thread in range(threads + 1)]
        others = [self._pool.submit(work, *stretch) for stretch in pairwise(edges[1:])]
        return [work(*edges[:2]), *(other.result() for other in others)]

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        """Its threads end when these rows are dropped, so none outlives a fit."""
        return ThreadPoolExecutor(THREADS - 1)

    @abstractmethod
    def spread(self, centred: bool) -> tuple[Floats, float]:
        """From a sample, a centre and the rows' mean square distance from it.

        It is their mean if they are dense and to be `centred`, and otherwise zero.
        """

    @abstractmethod
    def laid_out(self, weights: Floats) -> Floats:
        """From the weights' usual layout to that of these rows' kernels, or back."""

    @abstractmethod
    def _multiply(self, first: int, last: int, *operands: Any) -> None: ...

    @abstractmethod
    def _multiply_transposed(self, first: int, last: int, *operands: Any) -> None: ...

    @abstractmethod
    def gram(self, factors: Floats, features: Integers) -> Floats:
        """Σ factor_i a_i a_iᵀ over these ascending features and the intercept."""

    @abstractmethod
    def columns(self, features: Integers) -> tuple[Csr, Integers]:
        """A float64 matrix whose rows include these columns, and their places in it.

        The intercept's column has the number `self.features`. A full row may have no indices.
        """

    @abstractmethod
    def entries(self, features: Integers) -> int:
        """How many these columns have in all."""

    @abstractmethod
    def product_cost(self, outputs: int) -> float: ...

    @abstractmethod
    def gram_cost(self, features: int) -> float: ...


class DenseRows(Rows):
    entry_cost = 0.3

    def __init__(self, matrix: Any) -> None:
        super().__init__(matrix)
        self._by_blas = matrix.dtype == np.float64 and self.features >= LONG_ROW

    def times(self, weights: Floats, power: int | None = None) -> Floats:
        if power is not None or not self._by_blas:
            return super().times(weights, power)
        # With a few outputs, BLAS is faster this way round.
        return cast(Floats, np.add((weights[:-1].T @ self.matrix.T).T, weights[-1], order="C"))

    def transposed(self, slopes: Floats, power: int | None = None) -> Floats:
        if power is not None or not self._by_blas:
            return super().transposed(slopes, power)
        sums = np.empty((self.features + 1, slopes.shape[1]))
        sums[:-1] = (slopes.T @ self.matrix).T
        dense_products.sum_rows(slopes, sums[-1])
        return sums

    def spread(self, centred: bool) -> tuple[Floats, float]:
        sample = self.matrix[:: 1 + self.examples // SAMPLE]
        centre = sample.mean(axis=0, dtype=np.float64) * centred
        return centre, inner(offsets := sample - centre, offsets) / len(sample)

    def laid_out(self, weights: Floats) -> Floats:
        return np.ascontiguousarray(weights.T)

    def _multiply(self, first: int, last: int, *operands: Any) -> None:
        dense_products.multiply(self.matrix, first, last, *operands)

    def _multiply_transposed(self, first: int, last: int, *operands: Any) -> None:
        dense_products.multiply_transposed(self.matrix, first, last, *operands)

    def gram(self, factors: Floats, features: Integers) -> Floats:
        width, used = len(features) + 1, factors.nonzero()[0]
        gram, size = np.zeros((width, width)), max(SLAB // width, 2 * width)
        if self._by_blas and width > self.features and factors.min() == factors.max():
            np.multiply(self.matrix.T @ self.matrix, factors[0], out=gram[:-1, :-1])
            gram[-1] = gram[:, -1] = self.transposed(factors[:, None])[:, 0]
            return gram
        scaled = np.empty((min(size, len(used)), width))
        for first in range(0, len(used), size):
            part = scaled[: len(used) - first]
            dense_products.scale_rows(self.matrix, used[first:], features, factors, part)
            gram += part.T @ part
        return gram

    def columns(self, features: Integers) -> tuple[Csr, Integers]:
        places, values = self._copied
        new, count = np.unique(features[places[features] < 0]), places.max() + 1
        places[new] = np.arange(count, count + len(new))
        dense_products.copy_columns(self.matrix, new, values[count:])
        starts = np.arange(len(values) + 1, dtype=np.uint64) * np.uint64(self.examples)
        return Csr(starts, np.zeros(0, np.uint32), values.ravel()), places[features]

    @cached_property
    def _copied(self) -> tuple[Integers, Floats]:
        """Each column's place, or −1, among those copied so far. The rest take no memory yet."""
        values = np.empty((self.features + 1, self.examples))
        values[0] = 1
        return np.append(np.full(self.features, -1), 0), values

    def entries(self, features: Integers) -> int:
        return self.examples * len(features)

    def product_cost(self, outputs: int) -> float:
        return self.examples * self.features * (0.2 + 0.04 * outputs)

    def gram_cost(self, features: int) -> float:
        return self.examples * features * (1.5 + 0.012 * features)


class SparseRows(Rows):
    entry_cost = 1.5

    def __init__(self, matrix: Any) -> None:
        super().__init__(matrix)
        self.csr = Csr.of(matrix)

    def spread(self, centred: bool) -> tuple[Floats, float]:
        sample = self.csr.values[:: 1 + len(self.csr.values) // SAMPLE**2].astype(np.float64)
        mean_square = inner(sample, sample) / max(len(sample), 1)
        return np.zeros(0), mean_square * self.matrix.nnz / self.examples

    def laid_out(self, weights: Floats) -> Floats:
        return weights

    def _multiply(self, first: int, last: int, *operands: Any) -> None:
        sparse_products.multiply(self.csr, first, last, _classes(operands[0]), *operands)

    def _multiply_transposed(self, first: int, last: int, *operands: Any) -> None:
        sparse_products.multiply_transposed(self.csr, first, last, _classes(operands[0]), *operands)

    def gram(self, factors: Floats, features: Integers) -> Floats:
        size = len(features) + 1
        places = np.full(self.features, -1)
        places[features] = np.arange(size - 1)

        def work(first: int, last: int) -> Floats:
            own, scratch = np.zeros((size, size)), (np.empty(size, np.uint32), np.empty(size))
            sparse_products.add_gram(self.csr, first, last, factors, places, own, *scratch)
            return own

        cost = self.gram_cost(size) * np.count_nonzero(factors) / self.examples
        lower = reduce(operator.iadd, self._on_threads(work, cost, 4 * size**2))
        gram = lower + lower.T
        np.fill_diagonal(gram, lower.diagonal())
        return gram

    @cached_property
    def _column_lengths(self) -> Integers:
        """The intercept's comes last."""
        lengths = np.zeros(self.features + 1, np.intp)
        sparse_products.count_columns(self.csr, lengths)
        return lengths

    @cached_property
    def _by_column(self) -> Csr:
        starts = np.append(0, self._column_lengths.cumsum()).astype(np.uint64)
        by_column = Csr(starts, np.empty(starts[-1], np.uint32), np.empty(starts[-1]))
        sparse_products.transpose(self.csr, starts.copy(), by_column)
        return by_column

    def columns(self, features: Integers) -> tuple[Csr, Integers]:
        return self._by_column, features

    def entries(self, features: Integers) -> int:
        return int(self._column_lengths[features].sum())

    def product_cost(self, outputs: int) -> float:
        return float(len(self.csr.values) * (0.6 + 0.2 * outputs) + 5 * self.examples)

    @cached_property
    def _pairs(self) -> float:
        return float(np.square(np.diff(self.matrix.indptr), dtype=np.float64).sum()) / 2

    def gram_cost(self, features: int) -> float:
        pairs = min(self._pairs, self.examples * features**2 / 2)
        return self.product_cost(1) + pairs + 2 * features**2


def _classes(array: Floats) -> int | None:
    return None if array.shape[1] == 1 else array.shape[1]


def rows_of(matrix: Any) -> Rows:
    """For a C-ordered array, or a CSR matrix that has been through `validation.checked_data`."""
    return SparseRows(matrix) if sparse.issparse(matrix) else DenseRows(matrix)
