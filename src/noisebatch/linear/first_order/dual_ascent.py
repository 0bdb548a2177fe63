"""Dual coordinate ascent, the quickest method where the L2 penalty is strong beside the rows."""

import math
from collections.abc import Iterator

import numpy as np

from noisebatch.linear.first_order import dual_steps
from noisebatch.linear.first_order.dual_steps import HEADER, REACH, STIFFNESS, TARGET
from noisebatch.linear.kernels.instructions import LANES
from noisebatch.linear.numerics.sampling import shuffle
from noisebatch.linear.objective.goal import Goal
from noisebatch.linear.objective.problem import Point
from noisebatch.linear.objective.rows import SparseRows
import os
BIAS_SQUARE = float(os.environ.get("BS",0.3))  # of the rows' mean square length
DEBUG = os.environ.get("DBG")


class DualAscent:
    """The intercept has no penalty, and so no dual form. It is penalised for its distance from a
    centre, which moves to it after each pass: the method of multipliers."""

    def __init__(self, start: Point) -> None:
        self.problem = problem = start.problem
        rows, outputs = problem.rows, problem.outputs
        squares, reach = rows.square_lengths, problem.fractions / problem.penalty.l2
        self._bias_square = BIAS_SQUARE * float(squares.mean()) * problem.intercept
        self._records = np.zeros((rows.examples, HEADER + outputs))
        self._records[:, TARGET], self._records[:, REACH] = problem.loss.targets, reach
        self._records[:, STIFFNESS] = reach * (squares + self._bias_square)
        self._sparse = isinstance(rows, SparseRows)
        width = math.ceil(outputs / LANES) * LANES if self._sparse and outputs > 1 else outputs
        weights = np.zeros((rows.features + 1, width))
        self._centre = weights[-1, :outputs] = start.weights[-1]
        self._weights = rows.laid_out(weights)
        self._order = np.arange(rows.examples)
        self._classes, self._own = width if outputs > 1 else None, np.zeros(2 * width)
        # One fixed seed, so that a default fit can be repeated.
        self._random = np.random.default_rng(0)

    def _view(self):
        return (self._weights if self._sparse else self._weights.T)[:, : self.problem.outputs]

    def run(self) -> float:
        """One pass. Returns an estimate of the gap during it."""
        problem, rows = self.problem, self.problem.rows
        intercept = self._view()[-1]
        self._centre, intercept[:] = intercept.copy(), 2 * intercept - self._centre
        shuffle(self._order, self._random)
        steps, data = (dual_steps.sparse_steps, rows.csr) if self._sparse else (dual_steps.dense_steps, rows.matrix)
        problem.count(rows.examples)
        total = steps(data, self._classes, problem.loss.code, self._records, self._order, self._bias_square, self._weights, self._own)
        return total * problem.penalty.l2 / 2

    def point(self) -> Point:
        return self.problem.at(self._view().copy())
