"""The Newton direction of a problem with no L1 term.

Conjugate gradients find it, preconditioned by the Hessian's diagonal or by a Cholesky factor for
each output. Factors are built, and later rebuilt, once the products since the last build have cost
as much as a build. So an easy problem never pays for them, and a hard one wastes at most half.
"""

import numpy as np

from noisebatch.linear.compiling import Floats, kernel
from noisebatch.linear.numerics.conjugate_gradients import Operator, blend, conjugate_gradients
from noisebatch.linear.numerics.factoring import MAX_SIZE, Factor, factoring_cost
from noisebatch.linear.numerics.sampling import thinned
from noisebatch.linear.objective.problem import Point, Problem

MAX_FACTOR_ENTRIES = 2**26
MAX_PRODUCTS = 500
SAMPLES_PER_FEATURE = 10
# Most of a wide problem's eigenvalues equal l2, and the whole diagonal would spread them apart.
DIAGONAL_SHARE = 0.01
CHEAP = 3  # a build that costs this few products is made at every step
CALL_COST = 1e5  # what Python adds to a product, in nanoseconds


class SmoothStep:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        rows, outputs = problem.rows, problem.outputs
        product = 2 * rows.product_cost(outputs) + CALL_COST
        gram = outputs * rows.gram_cost(rows.features)
        wanted = max(SAMPLES_PER_FEATURE * rows.features / rows.examples, CHEAP * product / gram)
        self._sampled_fraction = 1.0 if wanted > 0.5 else wanted
        build = self._sampled_fraction * gram + outputs * factoring_cost(rows.features)
        fits = rows.features <= MAX_SIZE and outputs * rows.features**2 <= MAX_FACTOR_ENTRIES
        self._build_cost = build / product if fits else np.inf
        self._products = 0
        self._ridge = np.append(np.full(rows.features, problem.penalty.l2), 0)[:, None]
        self._factors: list[Factor] = []
        self._free = slice(None if problem.intercept else -1)

    def direction(self, point: Point, accuracy: float, overshot: bool) -> Floats:
        problem = self.problem
        gradient = point.gradient.copy()
        blend(1.0, gradient[:-1], problem.penalty.l2, point.weights[:-1])
        ridge = self._ridge
        if overshot:  # damping costs two sweeps to set up, so it waits until it is needed
            ridge = ridge + (problem.damping_per_pull * np.abs(gradient).max(axis=1))[:, None]
        if self._build_cost <= max(CHEAP, self._products):
            self._factors = self._factored(point.loss.curvatures, ridge)
            self._products = 0
            if problem.outputs == 1 and self._sampled_fraction == 1:
                return -self._solve(gradient)

        def product(direction: Floats) -> Floats:
            result = problem.rows.transposed(point.hessian_times(problem.rows.times(direction)))
            _add_scaled_rows(result, ridge, direction)
            return result

        solve = self._solve if self._factors else self._diagonal_solver(point, ridge)
        limit = min(MAX_PRODUCTS, self._build_cost + 1) if not self._factors else MAX_PRODUCTS
        precondition = solve if problem.outputs == 1 else lambda r: _centred(solve(r))
        direction, count = conjugate_gradients(
            product, precondition, gradient, accuracy, int(limit)
        )
        self._products += count
        problem.count(count * problem.rows.examples)
        return direction

    def _factored(self, curvatures: Floats, ridge: Floats) -> list[Factor]:
        rows, factors, sampled = self.problem.rows, [], self._sampled_fraction < 1
        # A sample can miss a rare feature, which would then seem to have no curvature.
        floors = rows.transposed(curvatures, power=2) / 2 if sampled else self.problem.zeros()
        for own, floor in zip(curvatures.T, floors.T, strict=True):
            if sampled and own.any():
                own = thinned(own, int(self._sampled_fraction * rows.examples))
            hessian = rows.gram(own, np.arange(rows.features))
            np.fill_diagonal(hessian, np.maximum(hessian.diagonal(), floor) + ridge[:, 0])
            factors.append(Factor(hessian[self._free, self._free]))
        return factors

    def _solve(self, residual: Floats) -> Floats:
        solution = np.zeros(residual.shape)
        for k, factor in enumerate(self._factors):
            solution[self._free, k] = factor.solve(residual[self._free, k])
        return solution

    def _diagonal_solver(self, point: Point, ridge: Floats) -> Operator:
        problem = self.problem
        curvatures = point.loss.curvatures.mean(axis=1, keepdims=True)
        diagonal = DIAGONAL_SHARE * problem.rows.transposed(curvatures, power=2) + ridge
        inverse = np.divide(1, diagonal, out=np.zeros_like(diagonal), where=diagonal > 0)
        inverse[-1] *= problem.intercept
        return lambda residual: inverse * residual


@kernel
def _add_scaled_rows(target: Floats, scales: Floats, source: Floats) -> None:
    for j in range(len(target)):
        for k in range(target.shape[1]):
            target[j, k] += scales[j, 0] * source[j, k]


def _centred(weights: Floats) -> Floats:
    """Make each feature's weights add up to 0 across classes, as at softmax's optimum."""
    weights -= np.einsum("jk->j", weights)[:, None] / weights.shape[1]
    return weights
