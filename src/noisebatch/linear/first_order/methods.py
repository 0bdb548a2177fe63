"""Each method's state, and its plain update. The solvers and `textbook` both drive these."""

import numpy as np

from noisebatch.linear.compiling import Floats, Integers
from noisebatch.linear.first_order import katyusha_steps, lazy_steps, table_steps
from noisebatch.linear.first_order.table_steps import Examples
from noisebatch.linear.objective.penalty import descend
from noisebatch.linear.objective.problem import Point, Problem
from noisebatch.linear.objective.rows import SparseRows
from noisebatch.theory.step_sizes import nesterov


class TableMethod:
    """SAGA if it renews its table; otherwise SVRG, or SGD while it has taken no snapshot."""

    def __init__(self, problem: Problem, start: Floats, renew: bool) -> None:
        self.problem, self.renew = problem, renew
        self.x, self.mean = start.copy(), problem.zeros()
        self.table = np.zeros((problem.rows.examples, problem.outputs))

    def snapshot(self, point: Point) -> None:
        """Move to the point, and fill the table there."""
        self.x, self.mean = point.weights.copy(), point.gradient.copy()
        self.table = point.slopes.copy()
        self.problem.count(self.problem.rows.examples)

    def run(
        self,
        order: Integers,
        steps: Floats,
        boosts: Floats,
        paces: Floats | None = None,
        total: Floats | None = None,
    ) -> None:
        """`paces` and `total` are those of `dense_steps`, and need dense rows."""
        problem, rows = self.problem, self.problem.rows
        examples = _examples(problem, boosts, self.table)
        shared = (examples, order, self.renew, problem.penalty, steps)
        if isinstance(rows, SparseRows):
            assert paces is None and total is None
            lazy_steps.run(rows.csr, *shared, self.x, self.mean)
        else:
            x, mean = rows.laid_out(self.x), rows.laid_out(self.mean)
            shrinks = 1 / (1 + steps * problem.penalty.l2)
            table_steps.dense_steps(rows.matrix, *shared, shrinks, x, mean, paces, total)
            self.x, self.mean = rows.laid_out(x), rows.laid_out(mean)
        problem.count(len(order))


class Katyusha:
    def __init__(self, problem: Problem, start: Floats) -> None:
        self.problem, self.z, self.y = problem, start.copy(), start.copy()

    def run_round(
        self,
        snapshot: Point,
        order: Integers,
        steps: Floats,
        boosts: Floats,
        tau: float,
        growth: float,
    ) -> Floats:
        """Returns the next snapshot: the mean of y, with step j weighted by (1 + growth)^j."""
        problem, rows = self.problem, self.problem.rows
        plan = katyusha_steps.Round(tau, 1 / (1 + growth), problem.penalty)
        shared = (_examples(problem, boosts, snapshot.slopes), order, plan, steps)
        parts = (self.z, self.y, problem.zeros(), snapshot.weights, snapshot.gradient)
        if isinstance(rows, SparseRows):
            done = np.zeros(rows.features, np.intp)
            katyusha_steps.sparse_steps(rows.csr, *shared, katyusha_steps.State(*parts), done)
            total = parts[2]
        else:
            state = katyusha_steps.State(*map(rows.laid_out, parts))
            katyusha_steps.dense_steps(rows.matrix, *shared, state)
            self.z, self.y, total = map(rows.laid_out, state[:3])
        problem.count(rows.examples + len(order))
        return total / float((plan.decay ** np.arange(len(order))).sum())


class FullGradient:
    """Proximal gradient descent, or FISTA if it extrapolates."""

    def __init__(self, start: Point, extrapolate: bool) -> None:
        self.extrapolate = extrapolate
        self.point = self.ahead = start
        self.t = 1.0

    def restart(self) -> None:
        self.ahead, self.t = self.point, 1.0

    def step(self, steps: Floats) -> Point:
        problem, last = self.point.problem, self.point
        weights = self.ahead.weights.copy()
        descend(weights, self.ahead.gradient, steps, problem.penalty)
        problem.count(problem.rows.examples)
        self.point = self.ahead = new = problem.at(weights)
        if self.extrapolate:
            momentum, self.t = nesterov(self.t)
            margins = new.margins + momentum * (new.margins - last.margins)
            self.ahead = Point(problem, weights + momentum * (weights - last.weights), margins)
        return new


def _examples(problem: Problem, boosts: Floats, table: Floats) -> Examples:
    loss, scratch = problem.loss, np.zeros(problem.outputs)
    return Examples(loss.code, loss.targets, problem.fractions, boosts, table, scratch)
