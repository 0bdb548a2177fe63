"""The proximal Newton direction of a problem with an L1 term or a sign constraint.

Only a working set moves: the non-zero weights, and the zeros that most want to leave. Coordinate
descent finds the signs of the model's minimum. It crawls where features are correlated, so it takes
turns with a Newton step among the non-zero weights, on which the model is smooth.
"""

import math

import numpy as np

from noisebatch.linear.compiling import Floats, Integers
from noisebatch.linear.newton.growing_gram import GrowingGram
from noisebatch.linear.newton.hessians import partial_hessian, partial_hessian_cost
from noisebatch.linear.newton.quadratic_models import ColumnModel, MatrixModel, Model
from noisebatch.linear.numerics.factoring import MAX_SIZE, factoring_cost
from noisebatch.linear.objective.losses import SQUARES
from noisebatch.linear.objective.penalty import inner
from noisebatch.linear.objective.problem import Point, Problem
from noisebatch.linear.objective.rows import DenseRows

# Zeros that join the working set at once: this many for each output, or as many as are non-zero
# already, or as many as have this many entries for each nanosecond of a product with the data.
NEWCOMERS, NEW_ENTRIES = 100, 0.3
MAX_TURNS = 30
GRAM_USES = 5  # the steps that share the cost of a growing Gram matrix
MATRIX_SWEEPS, COLUMN_SWEEPS = 10, 3
# In nanoseconds: what Python adds to a step through the columns, and to a turn.
COLUMNS_COST, TURN_COST = 1e6, 100_000
LEAST_PASSES = 40  # over the columns, in a step
DRAWS_PER_WEIGHT, LEAST_DRAWS, SLOW = 50, 10_000, 0.3
DRIFT = 0.05  # of any margin, up to which a Hessian is used again


class SparseStep:
    def __init__(self, problem: Problem) -> None:
        self.problem, self._quadratic = problem, problem.loss.code == SQUARES
        self._draws_per_weight, self._last_size, self._last_pull = DRAWS_PER_WEIGHT, 0, np.inf
        self._passes = LEAST_PASSES
        self._kept: tuple[Floats, Integers, Floats] | None = None
        self._growing, rows = None, problem.rows
        if self._quadratic and isinstance(rows, DenseRows) and rows.features > NEWCOMERS:
            self._growing = GrowingGram(problem, 2 * MAX_SIZE)

    def direction(self, point: Point, accuracy: float, overshot: bool) -> tuple[Floats, Floats]:
        """The change of the weights, and of the margins.

        It is damped whether or not a step has `overshot`: a sweep could overflow.
        """
        problem, outputs = self.problem, self.problem.outputs
        chosen, complete = self._working_set(point)
        penalised, direction = len(chosen), problem.zeros()
        if problem.intercept:
            chosen = np.concatenate((chosen, np.arange(direction.size - outputs, direction.size)))
        if not len(chosen):
            return direction, np.zeros(point.margins.shape)
        start, gradient = point.weights.take(chosen), point.gradient.take(chosen)
        features, classes = np.divmod(chosen, outputs)
        damping = np.zeros(len(chosen))
        if not self._quadratic:
            pulls = np.abs(problem.penalty.steepest(start, gradient, penalised))
            damping = pulls * problem.damping_per_pull[features]
            # With the working set settled, slow progress comes from too rough a sampled Hessian.
            settled = abs(len(chosen) - self._last_size) <= len(chosen) / 100
            if settled and pulls.max() > SLOW * self._last_pull:
                self._draws_per_weight = min(2 * self._draws_per_weight, problem.rows.examples)
                self._kept = None
            self._last_size, self._last_pull = len(chosen), pulls.max()
        draws = max(self._draws_per_weight * len(chosen), LEAST_DRAWS)
        model: Model
        if self._matrix_pays(features, draws):
            model = MatrixModel(
                self._hessian(point, chosen, draws), damping, problem.penalty, penalised
            )
            sweeps = MATRIX_SWEEPS + TURN_COST // (len(chosen) * (len(chosen) + 40))
            if complete:
                # Turns are cheap beside the matrix, and a quadratic's model is exact.
                accuracy = 1e-11 if self._quadratic else accuracy / 100
        else:
            model, sweeps = ColumnModel(point, features, classes, damping, penalised), COLUMN_SWEEPS
        direction.flat[chosen] = change = _minimum(model, start, gradient, sweeps, accuracy) - start
        if isinstance(model, ColumnModel):
            self._passes = max(model.passes, LEAST_PASSES)
            return direction, model.margins(change)
        if self._growing:
            return direction, self._growing.margins(features, change)
        return direction, problem.rows.times(direction)

    def _working_set(self, point: Point) -> tuple[Integers, bool]:
        """Ascending places in the flattened weights, and whether no zero was kept waiting."""
        problem, weights = self.problem, point.weights[:-1].ravel()
        urge = problem.penalty.steepest(weights, point.gradient[:-1].ravel(), len(weights))
        chosen = weights != 0
        waiting = ((urge != 0) & ~chosen).nonzero()[0]
        room = max(NEWCOMERS * problem.outputs, int(np.count_nonzero(chosen)))
        if len(waiting) > room:
            length = problem.rows.entries(waiting // problem.outputs) / len(waiting)
            room = max(room, int(NEW_ENTRIES * problem.rows.product_cost(1) / length))
        complete = len(waiting) <= room
        if not complete:
            waiting = waiting[np.argpartition(np.abs(urge[waiting]), -room)[-room:]]
        chosen[waiting] = True
        return chosen.nonzero()[0], complete

    def _matrix_pays(self, features: Integers, draws: int) -> bool:
        """Whether it costs less than as many passes over the columns as the last step made."""
        rows = self.problem.rows
        cost = partial_hessian_cost(self.problem, len(features), draws)
        cost /= GRAM_USES if self._growing else 1
        cost += 5 * factoring_cost(len(features)) - COLUMNS_COST
        by_columns = self._passes * rows.entry_cost * rows.entries(features)
        return len(features) <= MAX_SIZE and cost <= by_columns

    def _hessian(self, point: Point, chosen: Integers, draws: int) -> Floats:
        """A part of the last one built, if that has these weights and is still nearly right."""
        if self._growing:
            return self._growing.among(chosen)
        if self._kept is not None:
            margins, built, hessian = self._kept
            places = built.searchsorted(chosen)
            if (built.take(places, mode="clip") == chosen).all() and (
                self._quadratic or np.abs(point.margins - margins).max() <= DRIFT
            ):
                return hessian.take(places, axis=0).take(places, axis=1)
        hessian = partial_hessian(point, *np.divmod(chosen, self.problem.outputs), draws)
        self._kept = point.margins, chosen, hessian
        return hessian.copy()


def _minimum(model: Model, start: Floats, gradient: Floats, sweeps: int, accuracy: float) -> Floats:
    """Where the model's violation is `accuracy` times that at the start. It uses up `gradient`."""
    x, curvatures = start.copy(), model.diagonal + (model.penalty.l2 + 1e-100)

    def violation() -> float:
        """The size of the smallest subgradient, whatever the features' scales."""
        steepest = model.penalty.steepest(x, gradient, model.penalised)
        return math.sqrt(inner(steepest, steepest / curvatures))

    goal = accuracy * violation()
    for _ in range(MAX_TURNS):
        model.sweep(x, gradient, sweeps)
        if violation() <= goal:
            break
        _step_on_face(model, x, gradient)
        if violation() <= goal:
            break
    return x


def _step_on_face(model: Model, x: Floats, gradient: Floats) -> None:
    """A Newton step with the signs held, in place. A weight that would change sign stops at 0."""
    under_penalty = np.arange(len(x)) < model.penalised
    free = ((x != 0) | ~under_penalty).nonzero()[0]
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
