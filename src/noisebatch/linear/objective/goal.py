"""When a fit is done.

A gap of ε bounds the coefficients only to about √ε, and says little where the objective is itself
tiny. So the gap must be small beside the objective too, and the gradient must be small.
"""

import math

import numpy as np

from noisebatch.errors import InputError
from noisebatch.linear.compiling import Floats
from noisebatch.linear.objective.duality_gap import duality_gap
from noisebatch.linear.objective.losses import SQUARES
from noisebatch.linear.objective.penalty import inner
from noisebatch.linear.objective.problem import Point

# scikit-learn stops at the first point within `tol`, which can be well within it.
MARGIN = 0.03
SWEEP_GAIN = 10  # its coordinate descent also takes the steps that it measures
GRADIENT_SPREAD = 20  # the square of a typical gradient, over that of its largest entry
TINY = 1e-300
FALLING, FAR = 0.99, 100


class Goal:
    """`unit` is the objective's natural size. With `gap_only`, a gap of `tol` · `unit` will do."""

    def __init__(self, tol: float, unit: float = 1.0, gap_only: bool = False) -> None:
        self.tol, self.unit, self.gap_only = float(tol), unit, gap_only
        self._floor = 0.0  # the best lower bound on the minimum so far
        self._last: tuple[Point | None, float, float] = (None, 0.0, 0.0)

    def assess(self, point: Point) -> tuple[float, float]:
        """The point's gap, and its shortfall: about by what factor the objective's distance from
        the minimum must still shrink. A point with a shortfall of at most 1 is good enough."""
        if point is not self._last[0]:
            self._last = (point, *self._assessed(point))
        return self._last[1:]

    def likely_gap(self, start: Point) -> float:
        """A guess at the gap at which a fit from this point will be good enough."""
        problem, gap = start.problem, self.tol * min(self.unit, start.objective)
        if problem.loss.code == SQUARES:
            return gap
        return min(gap, GRADIENT_SPREAD * (MARGIN * self.tol) ** 2 / (2 * problem.penalty.l2))

    def _assessed(self, point: Point) -> tuple[float, float]:
        penalty, objective, unit = point.problem.penalty, point.objective, self.unit
        if not math.isfinite(objective + inner(point.gradient, point.gradient)):
            raise InputError("the objective overflowed; scale the features and the targets down")
        steep = 0 if self.gap_only else min(_steepness(point) / max(MARGIN * self.tol, TINY), 1e150)
        if penalty.l1 or penalty.l2:
            gap, before = max(objective - self._floor, 0.0), self._last[0]
            if steep > FAR and (before is None or objective < FALLING * before.objective):
                return gap, steep**2  # this far off, a new dual point would prove little more
            gap = min(duality_gap(point), gap)
            self._floor = objective - gap
            unit = unit if self.gap_only else min(unit, objective)
        else:
            gap = min(objective, _scaled_gradient(point, 0.5) * math.sqrt(unit))
        return gap, max(gap / max(self.tol * unit, TINY), steep**2)


def _steepness(point: Point) -> float:
    """What scikit-learn's default solvers hold to `tol`: the largest entry of the gradient, or for
    least squares the largest step of coordinate descent, beside the largest coefficient."""
    if point.problem.loss.code != SQUARES:
        return _scaled_gradient(point, 0)
    largest = _largest(point.weights[:-1])
    return SWEEP_GAIN * _scaled_gradient(point, 1) / largest if largest else 0.0


def _scaled_gradient(point: Point, power: float) -> float:
    """The largest entry of the smallest subgradient, over its feature's mean square to a power."""
    penalty, weights = point.problem.penalty, point.weights
    slopes = penalty.steepest(weights, point.gradient, weights[:-1].size)
    if power:
        with np.errstate(over="ignore"):  # a warm start may give weight to an empty column
            slopes /= (point.problem.mean_squares[:, None] + (penalty.l2 + TINY)) ** power
    return _largest(slopes)


def _largest(values: Floats) -> float:
    sizes = np.abs(values)
    return float(sizes.item(sizes.argmax()))  # far quicker than `max` on a few values
