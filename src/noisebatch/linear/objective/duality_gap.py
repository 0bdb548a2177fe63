"""How far a point's objective can be above the minimum, at most.

Take any slopes θ, with Σ s_i θ_i = 0 if there is an intercept, and let g = Σ s_i a_i θ_i. By
Fenchel duality the distance is at most the sum of two terms, neither of which is negative:

    the penalty's:  ψ(w) + ψ*(−g) + g·w
    the loss's:     Σ s_i (loss(z_i) + loss*(θ_i) − θ_i·z_i)

The loss's term is 0 for the point's own slopes. They are changed only as far as they must be, and
the term is then bounded in closed form, so that no conjugate is evaluated.
"""

import math

import numpy as np

from noisebatch.linear.compiling import Floats, kernel, summing_kernel
from noisebatch.linear.numerics.factoring import Factor
from noisebatch.linear.objective.losses import SQUARES
from noisebatch.linear.objective.penalty import inner
from noisebatch.linear.objective.problem import Point

BALANCED = 1e-13  # a mean slope that is this small, beside the loss's root, is rounding


def duality_gap(point: Point) -> float:
    """For a problem with a penalty. No loss is negative, so the objective itself is a bound."""
    penalty = point.problem.penalty
    balanced = _balanced(point)
    if balanced is None:
        return point.objective
    gradient, of_loss = balanced
    sums = _penalty_sums(point.weights[:-1].ravel(), gradient[:-1].ravel(), *penalty)
    slack, squares, along, lowest, highest = sums
    gap = point.objective
    if penalty.l2:
        gap = min(gap, of_loss + slack + squares / (2 * penalty.l2))
    if penalty.l1:
        # Shrunk until the L1 term holds the whole gradient, the slopes make ψ* zero.
        cut = 1 - 1 / max(1, -lowest / penalty.l1, highest / penalty.l1_below)
        gap = min(gap, _shrunk(point, of_loss, cut) + point.penalty + (1 - cut) * along)
    return max(float(gap), 0.0)


def _shrunk(point: Point, of_loss: float, cut: float) -> float:
    """A bound on the loss's term, once the slopes have lost this share of themselves.

    The term is convex in them, and is the loss itself where they are zero. For a small cut, the χ²
    distance is the closer bound.
    """
    loss = point.loss
    bound = of_loss + cut * loss.value
    if 0 < cut < 0.5:
        to_zero = _chi_square(loss.pulls.ravel(), loss.curvatures.ravel())
        bound = min(bound, (math.sqrt(of_loss) + cut * math.sqrt(to_zero)) ** 2)
    return bound


@summing_kernel
def _chi_square(pulls: Floats, curvatures: Floats) -> float:
    total = 0.0
    for i in range(len(pulls)):
        total += pulls[i] * (pulls[i] / max(curvatures[i], 1e-300))
    return total


@summing_kernel
def _penalty_sums(
    weights: Floats, gradient: Floats, l2: float, l1: float, l1_below: float
) -> tuple[float, float, float, float, float]:
    """The penalty's term is slack + squares / 2 l2. Then come g·w, and the range of g and 0."""
    slack = squares = along = lowest = highest = 0.0
    for j in range(len(weights)):
        held = min(max(gradient[j], -l1), l1_below)
        slack += l1 * abs(weights[j]) + held * weights[j]
        squares += (l2 * weights[j] + (gradient[j] - held)) ** 2
        along += gradient[j] * weights[j]
    for j in range(len(weights) if l1 else 0):
        lowest, highest = min(lowest, gradient[j]), max(highest, gradient[j])
    return slack, squares, along, lowest, highest


def _balanced(point: Point) -> tuple[Floats, float] | None:
    """The gradient of slopes whose mean is zero, and a bound on the loss's term for them.

    They are the slopes after a Newton step on the intercept, to first order. For probabilities the
    term is a Kullback-Leibler divergence, which is at most the χ² distance: the step's decrement.
    """
    problem, imbalance, coupling = point.problem, point.gradient[-1], point.loss.coupling
    size = _largest(imbalance)
    if size <= BALANCED * math.sqrt(point.loss.value):
        return point.gradient, 0.0
    if coupling is None:
        shift = imbalance / max(point.loss.curvatures.sum(), 1e-300)
    else:
        hessian = np.zeros((problem.outputs,) * 2)
        _add_intercept_hessian(coupling, problem.fractions, hessian)
        shift = Factor(hessian).solve(imbalance)
        shift -= (max(shift) + min(shift)) / 2
    # A longer step could take a probability below 0.
    if problem.loss.code != SQUARES and not _largest(shift) <= 0.5:
        return None
    change = point.hessian_times(np.full(point.margins.shape, shift))
    gradient = point.gradient - problem.pull_back(change)
    # Saturated probabilities leave no curvature with which to take up the imbalance.
    left = _largest(gradient[-1]) > 1e-9 * size + 1e-15
    return None if left else (gradient, abs(inner(shift, imbalance)))


def _largest(few: Floats) -> float:
    return float(max(map(abs, few.tolist())))


@kernel
def _add_intercept_hessian(p: Floats, fractions: Floats, hessian: Floats) -> None:
    for i in range(len(p)):
        for k in range(p.shape[1]):
            for other in range(k):
                pair = fractions[i] * p[i, k] * p[i, other]
                hessian[k, other] -= pair
    for k in range(p.shape[1]):
        for other in range(k):
            hessian[other, k] = pair = hessian[k, other]
            hessian[k, k] -= pair
            hessian[other, other] -= pair
