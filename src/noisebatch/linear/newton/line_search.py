"""Inexact proximal Newton steps with a line search."""

import math
from collections.abc import Iterator

from noisebatch.linear.compiling import Floats
from noisebatch.linear.newton.l1_step import SparseStep
from noisebatch.linear.newton.smooth_step import SmoothStep
from noisebatch.linear.objective.losses import SQUARES
from noisebatch.linear.objective.penalty import inner
from noisebatch.linear.objective.problem import Point

SUFFICIENT, HALVINGS, ROUNDING = 1e-4, 60, 1e-14
FAR, LEAST_SURPLUS, STRETCH = 1e-4, 0.03, 7
LOOSEST, TIGHTEST = 0.3, 0.01


def newton(point: Point) -> Iterator[Point]:
    """Ends when no step lowers the objective."""
    problem = point.problem
    step = SmoothStep(problem) if problem.penalty.smooth else SparseStep(problem)
    # A quadratic's model is exact, so it is worth solving well from the start.
    quadratic = problem.loss.code == SQUARES
    accuracy, overshot = TIGHTEST if quadratic else LOOSEST, False
    while True:
        problem.count(problem.rows.examples)
        following, length = _line_search(point, *step.direction(point, accuracy, overshot))
        if following is None:
            return
        if not quadratic:
            overshot |= length < 1
            progress = max(1 - following.objective / (point.objective or 1), 0)
            accuracy = min(max(progress**0.25, TIGHTEST), LOOSEST)
        yield (point := following)


def _line_search(point: Point, direction: Floats, change: Floats) -> tuple[Point | None, float]:
    problem = point.problem
    if not direction.any():
        return None, 0

    def moved(length: float) -> Point:
        if length == 1:
            return Point(problem, point.weights + direction, point.margins + change)
        return Point(problem, point.weights + length * direction, point.margins + length * change)

    trial = moved(1)
    promised = inner(point.gradient, direction) + trial.penalty - point.penalty
    # The gap goes on closing after the objective's changes have sunk below its rounding.
    allowed = point.objective * (1 + ROUNDING)
    for halvings in range(HALVINGS):
        length = math.ldexp(1, -halvings)
        trial = moved(length) if halvings else trial
        if not trial.objective <= allowed + SUFFICIENT * length * min(promised, 0):
            continue
        if length == 1 and problem.loss.code != SQUARES and -promised > FAR * point.objective:
            # A parabola keeps half of its promise. More means that the curvature falls on the way.
            surplus = (trial.objective - point.objective) / promised - 0.5
            if surplus > LEAST_SURPLUS:
                longer = moved(1 + min(STRETCH * surplus, 1))
                trial = longer if longer.objective < trial.objective else trial
        return trial, length
    return None, 0
