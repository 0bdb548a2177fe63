"""The first-order solvers: the plain methods, with the steps and the sampling chosen for them.

Every feature's step is divided by the square of its typical size, and examples are drawn by their
smoothness, so that neither a feature's scale nor an example's weight sets the pace for the rest.
"""

import math
from collections.abc import Iterator
from copy import copy
from itertools import count

import numpy as np
from numpy.random import Generator

from noisebatch.linear.compiling import Floats
from noisebatch.linear.first_order.methods import FullGradient, Katyusha, TableMethod
from noisebatch.linear.numerics.conjugate_gradients import blend
from noisebatch.linear.numerics.sampling import shuffled_epoch
from noisebatch.linear.objective.penalty import inner
from noisebatch.linear.objective.problem import Point, Problem
from noisebatch.theory.step_sizes import (
    LOSS_CURVATURE,
    katyusha_constants,
    nesterov,
    strongly_convex_sgd_rate,
)

UNIFORM_FRACTION = 0.1  # of the draws, so that no example is left out
# An example's curvature may grow during an epoch: by this factor, or to this fraction of the worst,
# unless even the mean is below that.
HEADROOM, LEAST_CURVATURE = 1.5, 0.003
PACE = 0.5  # the step, times L_max
FAST = 0.2  # while each epoch gains less than this fraction of the one before, momentum only hurts
PENALTY_REACH = 100
ROUNDING = 1e-13


class Geometry:
    """`scales` multiplies each feature's step. `norms` holds the rows' squares in that metric."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.worst = problem, LOSS_CURVATURE[problem.loss.name]
        sizes = problem.typical_squares.copy()
        # Where one example's curvature is not far above the penalty's, the penalty sets the scale.
        sizes[:-1] += PENALTY_REACH * problem.penalty.l2 * problem.rows.examples
        self.scales = 1 / np.where(sizes > 0, sizes, 1)
        self.scales[-1] = 0
        self.norms = problem.rows.times(self.scales[:, None], power=2)[:, 0]
        # Under a strong penalty, a whole share for the intercept would leave the features no step.
        self.scales[-1] = problem.intercept * min(inner(problem.fractions, self.norms) or 1, 1)
        self.norms += self.scales[-1]
        self.convexity = problem.penalty.l2 * float(self.scales[:-1].min())

    def sampling(self, curvatures: Floats | float) -> tuple[Floats, Floats, float]:
        """Probabilities, boosts and L_max, for examples whose losses have these curvatures."""
        fractions = self.problem.fractions
        smoothness = fractions * self.norms * curvatures
        if not smoothness.any():
            return fractions, np.ones(len(fractions)), 1.0
        probabilities = smoothness * ((1 - UNIFORM_FRACTION) / smoothness.sum())
        probabilities += UNIFORM_FRACTION / len(fractions)
        return probabilities, fractions / probabilities, float((smoothness / probabilities).max())


def variance_reduced(point: Point, random: Generator, renew: bool) -> Iterator[Point]:
    """SAGA or SVRG, with Nesterov's momentum from one epoch to the next.

    Steps follow the curvature at the epoch's start, which near the optimum is far below the worst
    case. An epoch that raises the objective is undone; it costs the momentum or else half the step.
    """
    problem = point.problem
    geometry, method = Geometry(problem), TableMethod(problem, point.weights, renew)
    last, t, pace, gain = point.weights, 1.0, PACE, 0.0
    # From zero, a first epoch with an empty table gets further than one with a snapshot.
    cold = not point.weights[:-1].any()
    while True:
        local = np.einsum("ik->i", point.loss.curvatures) / problem.fractions
        least = min(LEAST_CURVATURE * geometry.worst, inner(problem.fractions, local))
        local = np.clip(HEADROOM * local, least, geometry.worst)
        probabilities, boosts, smoothness = geometry.sampling(local)
        if not cold:
            method.snapshot(point)
        steps, cold = pace / smoothness * geometry.scales, False
        method.run(shuffled_epoch(probabilities, random), steps, boosts)
        momentum, t = nesterov(t)
        x = method.x
        trial = problem.at(_ahead(x, last, momentum, problem) if momentum else x)
        if momentum and _overshot(point, trial):
            trial, t = problem.at(x), 1.0
        if trial.objective <= point.objective * (1 + ROUNDING):
            earlier_gain, gain = gain, point.objective - trial.objective
            if ROUNDING * point.objective < gain < FAST * earlier_gain:
                t = 1.0
            point, last, pace = trial, x, min(1.1 * pace, PACE)
        else:
            last, t, pace = point.weights, 1.0, pace if momentum else pace / 2
        yield point


def _ahead(x: Floats, last: Floats, momentum: float, problem: Problem) -> Floats:
    ahead = x - last
    blend(momentum, ahead, 1.0, x)
    if not problem.penalty.smooth:
        ahead[:-1] *= ahead[:-1] * x[:-1] > 0
    return ahead


def _overshot(point: Point, trial: Point) -> bool:
    """Whether the objective rose. Below its rounding, the slopes at both ends still tell."""
    change = trial.objective - point.objective
    if not abs(change) <= ROUNDING * point.objective:
        return not change < 0
    penalty, move = point.problem.penalty, trial.weights - point.weights
    middle = (trial.weights[:-1] + point.weights[:-1]) / 2
    change = inner(point.gradient + trial.gradient, move) / 2
    change += penalty.l2 * inner(middle, move[:-1])
    sizes = np.abs(trial.weights[:-1]) - np.abs(point.weights[:-1])
    return change + penalty.l1 * float(sizes.sum()) > 0


def katyusha(point: Point, random: Generator) -> Iterator[Point]:
    """The schedule for no strong convexity, until τ has fallen to what the penalty guarantees.

    It starts again when a round overshoots, and so finds any convexity that the data adds.
    """
    problem = point.problem
    geometry, method = Geometry(problem), Katyusha(problem, point.weights)
    probabilities, boosts, smoothness = geometry.sampling(geometry.worst)
    steps, convexity, rounds = geometry.scales / (3 * smoothness), geometry.convexity, 0
    while True:
        order = np.concatenate([shuffled_epoch(probabilities, random) for _ in range(2)])
        tau, alpha = max(
            katyusha_constants(smoothness, mu, len(order), rounds) for mu in (0, convexity)
        )
        weights = method.run_round(point, order, steps, boosts, tau, alpha * convexity)
        if not problem.penalty.smooth:
            weights[:-1] *= method.z[:-1] != 0  # a mean would never be exactly zero
        last, point, rounds = point, problem.at(weights), rounds + 1
        if _overshot(last, point):
            method, rounds = Katyusha(problem, point.weights), 0
        yield point


def sgd(point: Point, random: Generator) -> Iterator[Point]:
    """The step changes between epochs. It falls as 1/t under an L2 term, and at least as 1/√t."""
    problem = point.problem
    geometry, method = Geometry(problem), TableMethod(problem, point.weights, renew=False)
    probabilities, boosts, smoothness = geometry.sampling(geometry.worst)
    for epochs in count():
        rate = 1 / (2 * smoothness * math.sqrt(epochs + 1))
        if geometry.convexity:
            taken = epochs * problem.rows.examples
            rate = min(rate, strongly_convex_sgd_rate(smoothness, geometry.convexity, taken))
        method.run(shuffled_epoch(probabilities, random), rate * geometry.scales, boosts)
        yield problem.at(method.x.copy())


def full_gradient(point: Point, extrapolate: bool) -> Iterator[Point]:
    """Gradient descent, or FISTA with restarts. L is found by backtracking."""
    problem, method = point.problem, FullGradient(point, extrapolate)
    worst = LOSS_CURVATURE[problem.loss.name]
    diagonal = worst * problem.mean_squares
    diagonal[:-1] += problem.penalty.l2
    diagonal[diagonal == 0] = 1
    scales = 1 / diagonal
    scales[-1] *= problem.intercept
    smoothness = 1.0
    while True:
        before = copy(method)
        new = method.step(scales / smoothness)
        move, shift = new.weights - before.ahead.weights, new.margins - before.ahead.margins
        # By convexity, this bounds how far the loss rose above its tangent.
        rise = inner(shift, new.loss.pulls - before.ahead.loss.pulls)
        room = smoothness * inner(diagonal[:, None] * move, move)
        # No L can exceed the scaled Hessian's trace, so past that the test only sees rounding.
        if rise > room and smoothness < len(diagonal):
            method, smoothness = before, 2 * smoothness
            continue
        smoothness *= 0.95 if rise else 1
        if extrapolate and _overshot(before.point, new):
            method.restart()
        yield new
