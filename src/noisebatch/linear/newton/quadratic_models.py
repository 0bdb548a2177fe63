"""The loss's Hessian on a working set of weights, as a matrix or through the data's columns."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from noisebatch.linear.compiling import (
    Floats,
    Integers,
    inlined,
    kernel,
    summing_kernel,
    summing_part,
)
from noisebatch.linear.kernels.sparse_products import Csr
from noisebatch.linear.numerics.conjugate_gradients import conjugate_gradients
from noisebatch.linear.numerics.factoring import Factor
from noisebatch.linear.objective.penalty import NO_PENALTY, Penalty, prox
from noisebatch.linear.objective.problem import Point

FACE_PRODUCTS, FACE_ACCURACY, FACE_DAMPING = 50, 0.03, 1e-10


class Model(ABC):
    """gᵀ(x − x₀) + ½ (x − x₀)ᵀH(x − x₀) + ψ(x). The first `penalised` entries of x are under ψ.

    H is the loss's Hessian plus a diagonal of `damping`.
    """

    diagonal: Floats

    def __init__(self, penalty: Penalty, penalised: int) -> None:
        self.penalty, self.penalised = penalty, penalised

    @abstractmethod
    def product(self, change: Floats) -> Floats:
        """H change."""

    @abstractmethod
    def sweep(self, x: Floats, gradient: Floats, times: int) -> None:
        """Coordinate descent, which keeps `gradient` the quadratic part's gradient at x."""

    @abstractmethod
    def solve_face(self, free: Integers, ridge: Floats, gradient: Floats) -> Floats:
        """−(H + diag(ridge))⁻¹ gradient among the free entries, or nearly that."""


@inlined
def _best(x: float, gradient: float, curvature: float, penalty: Penalty) -> float:
    """The minimum along one coordinate."""
    step = 1 / max(curvature, 1e-200)
    return prox(x - step * gradient, step, penalty) if curvature > 0 or penalty.l1 > 0 else x


@kernel
def _sweep_matrix(
    hessian: Floats, x: Floats, gradient: Floats, terms: Any, penalised: int, times: int
) -> None:
    penalty = Penalty(*terms)  # Numba is slow to take a named tuple from Python
    for _ in range(times):
        settled = True
        for c in range(len(x)):
            best = _best(x[c], gradient[c], hessian[c, c], penalty if c < penalised else NO_PENALTY)
            change, x[c] = best - x[c], best
            if change != 0:
                settled &= abs(change) <= 1e-14 * abs(best)
                for other in range(len(x)):
                    gradient[other] += change * hessian[c, other]
        if settled:
            return


class MatrixModel(Model):
    """For a small working set."""

    def __init__(self, hessian: Floats, damping: Floats, penalty: Penalty, penalised: int) -> None:
        super().__init__(penalty, penalised)
        self.hessian = hessian
        self.hessian.flat[:: len(hessian) + 1] += damping
        self.diagonal = self.hessian.diagonal()

    def product(self, change: Floats) -> Floats:
        return self.hessian @ change

    def sweep(self, x: Floats, gradient: Floats, times: int) -> None:
        _sweep_matrix(self.hessian, x, gradient, self.penalty[:], self.penalised, times)

    def solve_face(self, free: Integers, ridge: Floats, gradient: Floats) -> Floats:
        face = self.hessian.take(free, axis=0).take(free, axis=1)
        face.flat[:: len(free) + 1] += ridge
        return -Factor(face).solve(gradient)


# An example's Hessian, times its fraction, is diag(u) − u pᵀ, where p is 0 for one output. The
# kernels keep a change of the margins in `moved` (outputs × examples), and p times it in `mixed`.


@inlined
def _extent(columns: Csr, j: int, by_output: Floats) -> tuple[Any, Any, bool]:
    """A column's start and length, and whether it is full. LLVM then vectorises that case."""
    length = columns.starts[j + 1] - columns.starts[j]
    return columns.starts[j], length, length == by_output.shape[1]


@summing_part
def _move(
    columns: Csr, j: int, k: int, change: float, p: Floats | None, moved: Floats, mixed: Floats
) -> None:
    _, examples, values = columns
    first, length, full = _extent(columns, j, moved)
    for t in range(length):
        i = t if full else examples[first + t]
        moved[k, i] += change * values[first + t]
        if p is not None:
            mixed[i] += change * values[first + t] * p[k, i]


@summing_part
def _response(
    columns: Csr, j: int, k: int, u: Floats, p: Floats | None, moved: Floats, mixed: Floats
) -> float:
    _, examples, values = columns
    (first, length, full), total = _extent(columns, j, moved), 0.0
    for t in range(length):
        i = t if full else examples[first + t]
        own = moved[k, i] if p is None else moved[k, i] - mixed[i]
        total += values[first + t] * u[k, i] * own
    return total


@summing_kernel
def _add_diagonal(columns: Csr, pairs: Integers, curvatures: Floats, diagonal: Floats) -> None:
    _, examples, values = columns
    for c in range(len(diagonal)):
        j, k, total = pairs[c, 0], pairs[c, 1], 0.0
        first, length, full = _extent(columns, j, curvatures)
        for t in range(length):
            total += values[first + t] ** 2 * curvatures[k, t if full else examples[first + t]]
        diagonal[c] += total


@kernel
def _spread(
    columns: Csr, pairs: Integers, change: Floats, p: Floats | None, moved: Floats, mixed: Floats
) -> None:
    for c in range(len(change)):
        if change[c] != 0:
            _move(columns, pairs[c, 0], pairs[c, 1], change[c], p, moved, mixed)


@kernel
def _collect(
    columns: Csr,
    pairs: Integers,
    u: Floats,
    p: Floats | None,
    moved: Floats,
    mixed: Floats,
    total: Floats,
) -> None:
    for c in range(len(total)):
        total[c] += _response(columns, pairs[c, 0], pairs[c, 1], u, p, moved, mixed)


@kernel
def _sweep_columns(
    columns: Csr,
    pairs: Integers,
    u: Floats,
    p: Floats | None,
    diagonal: Floats,
    damping: Floats,
    x: Floats,
    gradient: Floats,
    penalty: Penalty,
    penalised: int,
    moved: Floats,
    mixed: Floats,
) -> None:
    for c in range(len(x)):
        j, k = pairs[c, 0], pairs[c, 1]
        slope = gradient[c] + _response(columns, j, k, u, p, moved, mixed)
        best = _best(x[c], slope, diagonal[c], penalty if c < penalised else NO_PENALTY)
        change, x[c] = best - x[c], best
        if change != 0:
            _move(columns, j, k, change, p, moved, mixed)
            gradient[c] += damping[c] * change


class ColumnModel(Model):
    """For any working set. `features` and `outputs` name its weights, the intercepts last.

    `passes` counts how often their columns have been read.
    """

    def __init__(
        self, point: Point, features: Integers, outputs: Integers, damping: Floats, penalised: int
    ) -> None:
        problem = point.problem
        super().__init__(problem.penalty, penalised)
        self.columns, places = problem.rows.columns(features)
        self.pairs = np.column_stack([places, outputs]).astype(np.uintp)
        curvatures, coupling = np.ascontiguousarray(point.loss.curvatures.T), point.loss.coupling
        self.p = None if coupling is None else np.ascontiguousarray(coupling.T)
        self.u = curvatures if self.p is None else self.p * problem.fractions
        self.damping, self.diagonal, self.passes = damping, damping.copy(), 0
        _add_diagonal(self.columns, self.pairs, curvatures, self.diagonal)

    def _at_rest(self) -> tuple[Floats, Floats]:
        return np.zeros(self.u.shape), np.zeros(0 if self.p is None else self.u.shape[1])

    def _product(self, pairs: Integers, change: Floats) -> Floats:
        state, total = self._at_rest(), np.zeros(len(change))
        self.passes += 2
        _spread(self.columns, pairs, change, self.p, *state)
        _collect(self.columns, pairs, self.u, self.p, *state, total)
        return total

    def margins(self, change: Floats) -> Floats:
        """By how much this change of the weights moves them."""
        moved, mixed = self._at_rest()
        _spread(self.columns, self.pairs, change, self.p, moved, mixed)
        return np.ascontiguousarray(moved.T)

    def product(self, change: Floats) -> Floats:
        return self._product(self.pairs, change) + self.damping * change

    def sweep(self, x: Floats, gradient: Floats, times: int) -> None:
        state, hessian = self._at_rest(), (self.columns, self.pairs, self.u, self.p, self.diagonal)
        self.passes += 2 * times + 1
        for _ in range(times):
            _sweep_columns(
                *hessian, self.damping, x, gradient, self.penalty, self.penalised, *state
            )
        _collect(self.columns, self.pairs, self.u, self.p, *state, gradient)

    def solve_face(self, free: Integers, ridge: Floats, gradient: Floats) -> Floats:
        pairs, ridge = self.pairs[free], ridge + FACE_DAMPING * self.diagonal[free]
        diagonal, ridge = self.diagonal[free] + ridge, self.damping[free] + ridge
        inverse = np.divide(1, diagonal, out=np.zeros(len(free)), where=diagonal > 0)
        return conjugate_gradients(
            lambda change: self._product(pairs, change) + ridge * change,
            lambda residual: inverse * residual,
            gradient,
            FACE_ACCURACY,
            FACE_PRODUCTS,
        )[0]
