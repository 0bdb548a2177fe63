"""The proximal Newton direction of a problem with an L1 term or a sign constraint.

Only a working set moves: the non-zero weights, and the zeros that most want to leave. Coordinate
descent finds the signs of the model's minimum. It crawls where features are correlated, so it takes
turns with a Newton step among the non-zero weights, on which the model is smooth.
"""

import numpy as np

from noisebatch.linear.compiling import Floats, Integers
from noisebatch.linear.newton.hessians import partial_hessian, partial_hessian_cost
from noisebatch.linear.newton.quadratic_models import ColumnModel, MatrixModel, Model
from noisebatch.linear.numerics.factoring import MAX_SIZE, factoring_cost
from noisebatch.linear.objective.losses import SQUARES
from noisebatch.linear.objective.problem import Point, Problem

NEWCOMERS = 100  # for each output; or as many as are non-zero already, if that is more
MAX_TURNS = 30
MATRIX_SWEEPS, COLUMN_SWEEPS = 10, 3
ENTRY_COST = 150  # of a step through the columns, in nanoseconds for each of their entries
MATRIX_WORTH = 30  # a matrix is built if it costs less than this many products with the data
SMALL_COST, TURN_COST = 2e6, 100_000  # nanoseconds
DRAWS_PER_WEIGHT, LEAST_DRAWS, SLOW = 50, 10_000, 0.3


class SparseStep:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._draws_per_weight, self._last_size, self._last_pull = DRAWS_PER_WEIGHT, 0, np.inf

    def direction(self, point: Point, accuracy: float, overshot: bool) -> Floats:
        """It is damped whether or not a step has `overshot`: a sweep could overflow."""
        problem, outputs = self.problem, self.problem.outputs
        chosen = self._working_set(point)
        penalised, direction = len(chosen), problem.zeros()
        if problem.intercept:
            chosen = np.append(chosen, np.arange(direction.size - outputs, direction.size))
        if not len(chosen):
            return direction
        start, gradient = point.weights.take(chosen), point.gradient.take(chosen)
        features, classes = np.divmod(chosen, outputs)
        damping = np.zeros(len(chosen))
        if problem.loss.code != SQUARES:
            pulls = np.abs(problem.penalty.steepest(start, gradient, penalised))
            damping = pulls * problem.damping_per_pull[features]
            # With the working set settled, slow progress comes from too rough a sampled Hessian.
            settled = abs(len(chosen) - self._last_size) <= len(chosen) / 100
            if settled and pulls.max() > SLOW * self._last_pull:
                self._draws_per_weight = min(2 * self._draws_per_weight, problem.rows.examples)
            self._last_size, self._last_pull = len(chosen), pulls.max()
        draws = max(self._draws_per_weight * len(chosen), LEAST_DRAWS)
        model: Model
        if self._matrix_pays(features, draws):
            hessian = partial_hessian(point, features, classes, draws)
            model = MatrixModel(hessian, damping, problem.penalty, penalised)
            sweeps = MATRIX_SWEEPS + TURN_COST // (len(chosen) * (len(chosen) + 40))
            # Turns are cheap beside the matrix, and a quadratic's model is exact.
            accuracy = 1e-11 if problem.loss.code == SQUARES else accuracy / 100
        else:
            model, sweeps = ColumnModel(point, features, classes, damping, penalised), COLUMN_SWEEPS
        x, goal = start.copy(), accuracy * _violation(model, start, gradient)
        for _ in range(MAX_TURNS):
            model.sweep(x, gradient, sweeps)
            if _violation(model, x, gradient) <= goal:
                break
            _step_on_face(model, x, gradient)
            if _violation(model, x, gradient) <= goal:
                break
        direction.flat[chosen] = x - start
        return direction

    def _working_set(self, point: Point) -> Integers:
        """Ascending places in the flattened weights."""
        weights = point.weights[:-1].ravel()
        chosen = weights != 0
        urge = np.abs(self.problem.penalty.steepest(weights, point.gradient[:-1].ravel(), len(weights)))
        waiting = np.flatnonzero((urge > 0) & ~chosen)
        room = max(NEWCOMERS * self.problem.outputs, int(np.count_nonzero(chosen)))
        if len(waiting) > room:
            waiting = waiting[np.argpartition(urge[waiting], -room)[-room:]]
        chosen[waiting] = True
        return np.flatnonzero(chosen)

    def _matrix_pays(self, features: Integers, draws: int) -> bool:
        rows, size = self.problem.rows, len(features)
        cost = partial_hessian_cost(self.problem, size, draws) + 5 * factoring_cost(size)
        cheap = cost <= SMALL_COST + MATRIX_WORTH * rows.product_cost(1)
        return size <= MAX_SIZE and (cheap or cost <= ENTRY_COST * rows.entries(features))


def _violation(model: Model, x: Floats, gradient: Floats) -> float:
    """The size of the smallest subgradient, whatever the features' scales."""
    curvature = model.diagonal + model.penalty.l2
    steepest = model.penalty.steepest(x, gradient, model.penalised)
    return float(np.sqrt((steepest**2 / (curvature + 1e-100)).sum()))


def _step_on_face(model: Model, x: Floats, gradient: Floats) -> None:
    """A Newton step with the signs held, in place. A weight that would change sign stops at 0."""
    under_penalty = np.arange(len(x)) < model.penalised
    free = np.flatnonzero((x != 0) | ~under_penalty)
    if not len(free):
        return
    ridge = np.where(under_penalty, model.penalty.l2, 0.0)
    steepest = model.penalty.steepest(x, gradient, model.penalised)
    step = np.zeros(len(x))
    step[free] = model.solve_face(free, ridge[free], steepest[free])
    closing = under_penalty & (x * step < 0)
    reach = np.divide(-x, step, out=np.full(len(x), np.inf), where=closing)
    # Up to the first zero the model is sure to fall. Further on, it has to be tried.
    safe = min(1.0, float(reach.min()))
    for length in (*(length for length in (1, 0.3, 0.1, 0.01) if length > safe), safe):
        change = np.where(reach <= length, -x, length * step)
        hessian_product = model.product(change)
        if (change * (steepest + 0.5 * (hessian_product + ridge * change))).sum() < 0:
            x += change
            gradient += hessian_product
            return
