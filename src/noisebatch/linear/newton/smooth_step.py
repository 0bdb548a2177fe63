"""The Newton direction of a problem with no L1 term.

Conjugate gradients find it, preconditioned by the Hessian's diagonal or by a Cholesky factor for
each output. Factors are built, and later rebuilt, once the products since the last build have cost
as much as a build. So an easy problem never pays for them, and a hard one wastes at most half.
Where the whole Hessian is cheap, its factor gives the direction at once.
"""

import numpy as np

from noisebatch.linear.compiling import Floats, kernel
from noisebatch.linear.newton.hessians import softmax_hessian
from noisebatch.linear.numerics.conjugate_gradients import Operator, conjugate_gradients
from noisebatch.linear.numerics.factoring import MAX_SIZE, Factor, factoring_cost
from noisebatch.linear.numerics.sampling import thinned
from noisebatch.linear.objective.losses import SQUARES
from noisebatch.linear.objective.problem import Point, Problem
from noisebatch.linear.objective.rows import DenseRows

MAX_FACTOR_ENTRIES = 2**26
MAX_PRODUCTS = 500
SAMPLES_PER_FEATURE = 10
# Most of a wide problem's eigenvalues equal l2, and the whole diagonal would spread them apart.
LEAST_DIAGONAL_SHARE = 0.01
# A build that costs this few products is made from every example, and at every step. A quadratic
# needs only one.
CHEAP, CHEAP_ONCE = 5, 30
CALL_COST = 1e5  # what Python adds to a product, in nanoseconds


class SmoothStep:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        rows, outputs = problem.rows, problem.outputs
        self._quadratic = problem.loss.code == SQUARES
        self._cheap = CHEAP_ONCE if self._quadratic else CHEAP / min(outputs, 2)
        product = 2 * rows.product_cost(outputs) + CALL_COST
        gram = outputs * rows.gram_cost(rows.features)
        wanted = max(
            SAMPLES_PER_FEATURE * rows.features / rows.examples, self._cheap * product / gram
        )
        self._sampled_fraction = 1.0 if wanted > 0.5 else wanted
        build = self._sampled_fraction * gram + outputs * factoring_cost(rows.features)
        fits = rows.features <= MAX_SIZE and outputs * rows.features**2 <= MAX_FACTOR_ENTRIES
        self._build_cost = build / product if fits else np.inf
        size = (rows.features + 1) * outputs
        whole = 3 * rows.gram_cost(size) + factoring_cost(size)
        self._whole = outputs > 1 and isinstance(rows, DenseRows) and whole < outputs * product
        self._products = 0
        self._ridge = np.full((rows.features + 1, outputs), problem.penalty.l2)
        self._ridge[-1] = 0
        self._factor: Factor | None = None

    def direction(self, point: Point, accuracy: float, overshot: bool) -> tuple[Floats, Floats]:
        """The change of the weights, and of the margins."""
        direction = self._solved(point, accuracy, overshot)
        return direction, self.problem.rows.times(direction)

    def _solved(self, point: Point, accuracy: float, overshot: bool) -> Floats:
        problem, ridge = self.problem, self._ridge
        gradient = point.gradient.copy()
        _add_product(gradient.ravel(), ridge.ravel(), point.weights.ravel())
        if overshot:  # damping costs two sweeps to set up, so it waits until it is needed
            ridge = ridge + (problem.damping_per_pull * np.abs(gradient).max(axis=1))[:, None]
        if self._whole:
            hessian = softmax_hessian(point)
            hessian.flat[:: len(hessian) + 1] += ridge.ravel()[: len(hessian)]
            direction = -Factor(hessian).solve(gradient.ravel()).reshape(gradient.shape)
            _centre_rows(direction)
            return direction
        due = self._build_cost <= max(self._cheap, self._products)
        if due and not (self._quadratic and self._factor):
            self._factor, self._products = self._factored(point.loss.curvatures, ridge), 0
            if problem.outputs == 1 and self._sampled_fraction == 1:
                return -self._factor.solve(gradient)

        def product(direction: Floats) -> Floats:
            result = problem.rows.transposed(point.hessian_times(problem.rows.times(direction)))
            _add_product(result.ravel(), ridge.ravel(), direction.ravel())
            return result

        solve = self._factor.solve if self._factor else self._diagonal_solver(point, ridge)
        limit = MAX_PRODUCTS if self._factor else min(MAX_PRODUCTS, self._build_cost + 1)

        def precondition(residual: Floats) -> Floats:
            corrected = solve(residual)
            if problem.outputs > 1:
                _centre_rows(corrected)
            return corrected

        direction, count = conjugate_gradients(
            product, precondition, gradient, accuracy, int(limit)
        )
        self._products += count
        problem.count(count * problem.rows.examples)
        return direction

    def _factored(self, curvatures: Floats, ridge: Floats) -> Factor:
        rows, sampled = self.problem.rows, self._sampled_fraction < 1
        features, size = np.arange(rows.features), rows.features + self.problem.intercept
        hessians = np.empty((self.problem.outputs, size, size))
        for k, own in enumerate(np.ascontiguousarray(curvatures.T)):
            if sampled and own.any():
                own = thinned(own, int(self._sampled_fraction * rows.examples))
            hessians[k] = rows.gram(own, features)[:size, :size]
        diagonals = np.einsum("kjj->jk", hessians)
        if sampled:
            # A sample can miss a rare feature, which would then seem to have no curvature.
            np.maximum(diagonals, rows.transposed(curvatures, power=2)[:size] / 2, out=diagonals)
        diagonals += ridge[:size]
        return Factor(hessians)

    def _diagonal_solver(self, point: Point, ridge: Floats) -> Operator:
        problem, rows = self.problem, self.problem.rows
        share = min(max((rows.examples / rows.features) ** 2, LEAST_DIAGONAL_SHARE), 1)
        curvatures = point.loss.curvatures.mean(axis=1, keepdims=True)
        diagonal = share * rows.transposed(curvatures, power=2) + ridge
        inverse = np.divide(1, diagonal, out=np.zeros_like(diagonal), where=diagonal > 0)
        inverse[-1] *= problem.intercept
        return lambda residual: inverse * residual


@kernel
def _add_product(target: Floats, left: Floats, right: Floats) -> None:
    for j in range(len(target)):
        target[j] += left[j] * right[j]


@kernel
def _centre_rows(weights: Floats) -> None:
    """Make each feature's weights add up to 0 across classes, as at softmax's optimum."""
    for j in range(len(weights)):
        mean = 0.0
        for k in range(weights.shape[1]):
            mean += weights[j, k] / weights.shape[1]
        for k in range(weights.shape[1]):
            weights[j, k] -= mean
