"""The Newton direction of a problem with no L1 term.

Conjugate gradients find it, preconditioned by the Hessian's diagonal or by a Cholesky factor for
each output. Factors are built, and later rebuilt, once the products since the last build have cost
as much as a build. So an easy problem never pays for them, and a hard one wastes at most half.
"""

import numpy as np

from noisebatch.linear.compiling import Floats
from noisebatch.linear.conjugate_gradients import Operator, blend, conjugate_gradients
from noisebatch.linear.factoring import MAX_SIZE, Factor, factoring_cost
from noisebatch.linear.problem import Point, Problem
from noisebatch.linear.sampling import thinned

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
        self._sampled_share = 1.0 if wanted > 0.5 else wanted
        build = self._sampled_share * gram + outputs * factoring_cost(rows.features)
        fits = rows.features <= MAX_SIZE and outputs * rows.features**2 <= MAX_FACTOR_ENTRIES
        self._build_cost = build / product if fits else np.inf
        self._products = 0
        self._factors: list[Factor] = []
        self._free = slice(None if problem.intercept else -1)

    def direction(self, point: Point, accuracy: float) -> Floats:
        problem = self.problem
        gradient = point.gradient.copy()
        blend(1.0, gradient[:-1], problem.penalty.l2, point.weights[:-1])
        if self._build_cost <= max(CHEAP, self._products):
            self._factors = [self._factor(column) for column in point.curvatures.T]
            self._products = 0
            if problem.outputs == 1 and self._sampled_share == 1:
                return -self._solve(gradient)

        def product(direction: Floats) -> Floats:
            bent = problem.rows.transposed(point.bend(problem.rows.times(direction)))
            blend(1.0, bent[:-1], problem.penalty.l2, direction[:-1])
            return bent

        solve = self._solve if self._factors else self._diagonal_solver(point)
        limit = min(MAX_PRODUCTS, self._build_cost + 1) if not self._factors else MAX_PRODUCTS
        precondition = solve if problem.outputs == 1 else lambda r: _centred(solve(r))
        direction, count = conjugate_gradients(
            product, precondition, gradient, accuracy, int(limit)
        )
        self._products += count
        problem.evaluations += count * problem.rows.examples
        return direction

    def _factor(self, curvatures: Floats) -> Factor:
        rows = self.problem.rows
        if self._sampled_share < 1 and curvatures.any():
            curvatures = thinned(curvatures, int(self._sampled_share * rows.examples))
        hessian = rows.gram(curvatures, np.arange(rows.features))
        hessian.flat[: -1 : len(hessian) + 1] += self.problem.penalty.l2
        return Factor(hessian[self._free, self._free])

    def _solve(self, residual: Floats) -> Floats:
        solution = np.zeros(residual.shape)
        for k, factor in enumerate(self._factors):
            solution[self._free, k] = factor.solve(residual[self._free, k])
        return solution

    def _diagonal_solver(self, point: Point) -> Operator:
        problem = self.problem
        curvatures = point.curvatures.mean(axis=1, keepdims=True)
        diagonal = problem.rows.transposed(curvatures, power=2)
        diagonal *= DIAGONAL_SHARE
        diagonal[:-1] += problem.penalty.l2
        inverse = np.divide(1, diagonal, out=np.zeros_like(diagonal), where=diagonal > 0)
        inverse[-1] *= problem.intercept
        return lambda residual: inverse * residual


def _centred(weights: Floats) -> Floats:
    """Softmax ignores what all classes share, so the optimum's weights add up to 0 across them."""
    weights -= np.einsum("jk->j", weights)[:, None] / weights.shape[1]
    return weights
