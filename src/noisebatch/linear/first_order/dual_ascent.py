"""Dual coordinate ascent, the quickest method where the L2 penalty is strong beside the rows."""

import math
from collections.abc import Iterator

import numpy as np

from noisebatch.linear.compiling import Integers
from noisebatch.linear.first_order import dual_steps
from noisebatch.linear.first_order.dual_steps import HEADER, MISS, REACH, STIFFNESS, TARGET
from noisebatch.linear.kernels.instructions import LANES
from noisebatch.linear.numerics.sampling import shuffle
from noisebatch.linear.objective.goal import Goal
from noisebatch.linear.objective.problem import Point, Problem
from noisebatch.linear.objective.rows import SparseRows

# What the intercept adds to each example's stiffness: a constant, and a share of their mean.
BIAS_STIFFNESS, BIAS_SHARE = 0.1, 0.02
STRAGGLING, REVISITS = 3, 3  # examples that miss by this many times the mean are visited again
PASSES_PER_POINT, WINDOW, MAX_PASSES_LEFT = 16, 8, 50
ROUNDING = 1e-20


def dual_ascent(point: Point, goal: Goal) -> Iterator[Point]:
    """From zero coefficients. Ends early if the passes gain too slowly.

    A point costs as much as a pass, so one is made only when the passes' own estimate of the gap
    says that it may be good enough.
    """
    method = DualAscent(point)
    estimates: list[float] = []
    floor, wanted = ROUNDING * point.objective, goal.likely_gap(point)
    while True:
        for _ in range(PASSES_PER_POINT):
            estimates.append(method.run())
            hopeless = not _passes_left(estimates, max(wanted, floor)) <= MAX_PASSES_LEFT
            if hopeless or estimates[-1] <= wanted:
                break
        yield (point := method.point())
        if hopeless or estimates[-1] <= floor:
            return
        wanted = estimates[-1] / max(goal.assess(point)[1], 1) / 2


def _passes_left(estimates: list[float], wanted: float) -> float:
    """At the pace of the last few."""
    if len(estimates) <= WINDOW or estimates[-1] <= wanted:
        return 0.0
    shrinkage = estimates[-1 - WINDOW] / estimates[-1]
    if not shrinkage > 1:
        return math.inf
    return WINDOW * math.log(estimates[-1] / wanted, shrinkage)


def stiffness(problem: Problem) -> float:
    """About the mean of q: by how much a change of an example's slope moves its own margin."""
    return problem.rows.spread(problem.intercept)[1] / problem.rows.examples / problem.penalty.l2


class DualAscent:
    """The intercept has no penalty, and so no dual form. It is penalised for its distance from an
    anchor, which moves to it after each pass: the method of multipliers."""

    def __init__(self, start: Point) -> None:
        self.problem = problem = start.problem
        rows, outputs = problem.rows, problem.outputs
        self._centre, mean_square = rows.spread(problem.intercept)
        unit = problem.penalty.l2 * rows.examples
        self._bias_square = (BIAS_STIFFNESS * unit + BIAS_SHARE * mean_square) * problem.intercept
        self._records = np.zeros((rows.examples, HEADER + outputs))
        self._records[:, TARGET], self._records[:, STIFFNESS] = problem.loss.targets, -1
        self._records[:, REACH] = problem.fractions / problem.penalty.l2
        sparse = isinstance(rows, SparseRows)
        width = math.ceil(outputs / LANES) * LANES if sparse and outputs > 1 else outputs
        self._laid_out = rows.laid_out(np.zeros((rows.features + 1, width)))
        self._weights = (self._laid_out if sparse else self._laid_out.T)[:, :outputs]
        self._anchor = self._weights[-1] = start.weights[-1]
        self._classes, self._scratch = width if outputs > 1 else None, np.zeros(2 * width)
        self._order = np.arange(rows.examples)
        # One fixed seed, so that a default fit can be repeated.
        self._random = np.random.default_rng(0)

    def run(self) -> float:
        """One pass. Returns an estimate of the gap during it."""
        intercept, misses = self._weights[-1], self._records[:, MISS]
        self._anchor, intercept[:] = intercept.copy(), 2 * intercept - self._anchor
        total = self._visit(self._order)
        # Examples that nearly repeat one another settle far more slowly than the rest.
        stragglers = np.flatnonzero(misses > STRAGGLING * total / len(misses))
        for _ in range(REVISITS):
            self._visit(stragglers)
        return total * self.problem.penalty.l2 / 2

    def _visit(self, order: Integers) -> float:
        problem, rows = self.problem, self.problem.rows
        shuffle(order, self._random)
        problem.count(len(order))
        shared = (self._classes, problem.loss.code, self._records, order, self._bias_square)
        if isinstance(rows, SparseRows):
            return dual_steps.sparse_steps(rows.csr, *shared, self._laid_out, self._scratch)
        scratch = self._scratch, np.empty(rows.features)
        return dual_steps.dense_steps(rows.matrix, self._centre, *shared, self._laid_out, *scratch)

    def point(self) -> Point:
        weights = self._weights.copy()
        if self._centre.any():
            weights[-1] -= np.einsum("j,jk->k", self._centre, weights[:-1])
        return self.problem.at(weights)
