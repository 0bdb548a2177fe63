"""The data matrix A, dense or sparse, behind one set of products.

Weights have a row for each feature and a last row for the intercept, and are always float64. The
data keeps its own precision.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

import numba
import numpy as np
from scipy import sparse

from noisebatch.linear import sparse_products
from noisebatch.linear.compiling import Floats, Integers
from noisebatch.linear.sparse_products import Csr

Result = TypeVar("Result")
CHUNK = 2**20  # entries of a dense matrix that are converted or scaled at a time
THREADS: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
WORTH_A_THREAD = 2e6  # nanoseconds


class Rows(ABC):
    """Costs are rough nanoseconds. Only their ratios matter, and only to speed."""

    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix
        self.examples: int = matrix.shape[0]
        self.features: int = matrix.shape[1]

    @abstractmethod
    def times(self, weights: Floats) -> Floats:
        """The margins AW + b."""

    def transposed(self, slopes: Floats, power: int = 1) -> Floats:
        """Aᵀ slopes, then the slopes' sum. A power of 2 squares A's entries; 0 marks non-zeros."""
        sums = np.zeros((self.features + 1, slopes.shape[1]))
        self._add_transposed(slopes, power, sums)
        sums[-1] = np.einsum("ik->k", slopes)
        return sums

    @abstractmethod
    def _add_transposed(self, slopes: Floats, power: int, sums: Floats) -> None: ...

    @abstractmethod
    def squared_norms(self, scales: Floats) -> Floats:
        """Σ_j scale_j a_ij² for each row, the intercept's 1 included."""

    @abstractmethod
    def gram(self, factors: Floats, features: Integers) -> Floats:
        """Σ factor_i a_i a_iᵀ over these ascending features and the intercept."""

    @abstractmethod
    def columns(self, features: Integers) -> Csr:
        """These columns and then the intercept's, as the rows of a float64 matrix."""

    @abstractmethod
    def product_cost(self, outputs: int) -> float: ...

    @abstractmethod
    def gram_cost(self, features: int) -> float: ...


class DenseRows(Rows):
    def _chunks(self, count: int, width: int) -> Iterator[slice]:
        size = max(CHUNK // max(width, 1), 256)
        return (slice(first, first + size) for first in range(0, count, size))

    def _in_float64(self, power: int = 1) -> Iterator[tuple[slice, Floats]]:
        if power == 1 and self.matrix.dtype == np.float64:
            yield slice(None), self.matrix
            return
        for chunk in self._chunks(self.examples, 8 * self.features):
            part = self.matrix[chunk]
            if power == 2:
                yield chunk, np.square(part, dtype=np.float64)
            else:
                yield chunk, (part if power else part != 0).astype(np.float64)

    def times(self, weights: Floats) -> Floats:
        margins = np.empty((self.examples, weights.shape[1]))
        for chunk, part in self._in_float64():
            np.dot(part, weights[:-1], out=margins[chunk])
        margins += weights[-1]
        return margins

    def _add_transposed(self, slopes: Floats, power: int, sums: Floats) -> None:
        for chunk, part in self._in_float64(power):
            sums[:-1] += np.dot(slopes[chunk].T, part).T

    def squared_norms(self, scales: Floats) -> Floats:
        parts = [part @ scales[:-1] for _, part in self._in_float64(power=2)]
        norms: Floats = np.concatenate(parts) + scales[-1]
        return norms

    def gram(self, factors: Floats, features: Integers) -> Floats:
        gram = np.zeros((len(features) + 1,) * 2)
        used = np.flatnonzero(factors)
        for chunk in self._chunks(len(used), len(features)):
            part = self.matrix[chunk if len(used) == self.examples else used[chunk]]
            if len(features) < self.features:
                part = part.take(features, axis=1)
            roots = np.sqrt(factors[used[chunk]])
            scaled = np.einsum("ij,i->ij", part, roots)
            gram[:-1, :-1] += scaled.T @ scaled
            gram[-1, :-1] += roots @ scaled
        gram[:-1, -1], gram[-1, -1] = gram[-1, :-1], factors.sum()
        return gram

    def columns(self, features: Integers) -> Csr:
        values = np.ones((len(features) + 1, self.examples))
        values[:-1] = self.matrix.take(features, axis=1).T
        starts = np.arange(len(values) + 1, dtype=np.uint64) * np.uint64(self.examples)
        examples = np.tile(np.arange(self.examples, dtype=np.uint32), len(values))
        return Csr(starts, examples, values.ravel())

    def product_cost(self, outputs: int) -> float:
        return self.examples * self.features * (0.2 + 0.04 * outputs)

    def gram_cost(self, features: int) -> float:
        return self.examples * features * (1.5 + 0.012 * features)


class SparseRows(Rows):
    def __init__(self, matrix: Any) -> None:
        super().__init__(matrix)
        self.csr = Csr.of(matrix)

    def _shared_out(self, outputs: int, work: Callable[[int, int], Result]) -> list[Result]:
        """Run `work` on stretches of rows. Numba's own threads are unsafe across forks."""
        # Each thread of a transposed product also fills and adds a whole array of weights.
        overhead = WORTH_A_THREAD + self.features * outputs
        threads = min(THREADS, int(self.product_cost(outputs) / overhead))
        if threads < 2:
            return [work(0, self.examples)]
        shares = np.arange(threads) * (self.matrix.nnz / threads)
        edges = [*np.searchsorted(self.matrix.indptr, shares).tolist(), self.examples]
        with ThreadPoolExecutor(threads - 1) as pool:
            others = [pool.submit(work, *stretch) for stretch in pairwise(edges[1:])]
            return [work(*edges[:2]), *(other.result() for other in others)]

    def times(self, weights: Floats) -> Floats:
        outputs = weights.shape[1]
        margins = np.tile(weights[-1], (self.examples, 1))

        def work(first: int, last: int) -> None:
            sparse_products.multiply(self.csr, first, last, _classes(outputs), weights, margins)

        self._shared_out(outputs, work)
        return margins

    def _add_transposed(self, slopes: Floats, power: int, sums: Floats) -> None:
        classes = _classes(slopes.shape[1])

        def work(first: int, last: int) -> Floats:
            own = np.zeros_like(sums) if first else sums
            sparse_products.multiply_transposed(self.csr, first, last, classes, slopes, power, own)
            return own

        for own in self._shared_out(slopes.shape[1], work):
            if own is not sums:
                sums += own

    def squared_norms(self, scales: Floats) -> Floats:
        squares = self.csr._replace(values=np.square(self.csr.values, dtype=np.float64))
        norms = np.full((self.examples, 1), scales[-1])
        sparse_products.multiply(squares, 0, self.examples, None, scales.reshape(-1, 1), norms)
        return norms[:, 0]

    def gram(self, factors: Floats, features: Integers) -> Floats:
        size = len(features) + 1
        places = np.full(self.features, -1)
        places[features] = np.arange(size - 1)
        lower, scratch = np.zeros((size, size)), (np.empty(size, np.uint32), np.empty(size))
        sparse_products.add_gram(self.csr, np.ascontiguousarray(factors), places, lower, *scratch)
        gram = lower + lower.T
        np.fill_diagonal(gram, lower.diagonal())
        return gram

    @cached_property
    def _by_column(self) -> Any:
        ones = sparse.csr_array(np.ones((1, self.examples)))
        return sparse.vstack([self.matrix.T.tocsr(), ones], format="csr")

    def columns(self, features: Integers) -> Csr:
        return Csr.of(self._by_column[np.append(features, self.features)])

    def product_cost(self, outputs: int) -> float:
        return float(self.matrix.nnz * (0.6 + 0.2 * outputs) + 5 * self.examples)

    @cached_property
    def _pairs(self) -> float:
        return float(np.square(np.diff(self.matrix.indptr), dtype=np.float64).sum()) / 2

    def gram_cost(self, features: int) -> float:
        pairs = min(self._pairs, self.examples * features**2 / 2)
        return self.product_cost(1) + pairs + 2 * features**2


def _classes(outputs: int) -> int | None:
    return None if outputs == 1 else outputs


def rows_of(matrix: Any) -> Rows:
    """For a C-ordered array, or a CSR matrix that has been through `inputs.checked_data`."""
    return SparseRows(matrix) if sparse.issparse(matrix) else DenseRows(matrix)
