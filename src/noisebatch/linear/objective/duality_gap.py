"""How far a point can be from the optimum, at most.

For any slopes θ, D(θ) = −Σ s_i loss*(θ_i) − ψ*(−Σ s_i a_i θ_i) is a lower bound of the objective,
provided that Σ s_i θ_i = 0 when there is an intercept. At the optimum's own slopes it is tight.
"""

import math

import numpy as np

from noisebatch.linear.compiling import Floats
from noisebatch.linear.objective.penalty import inner
from noisebatch.linear.objective.problem import Point, Problem


def lower_bound(point: Point) -> float:
    """The dual value of the point's slopes, made feasible. No loss is negative, so 0 is a bound."""
    problem, penalty = point.problem, point.problem.penalty
    if problem.intercept:
        slopes = _balanced(point)
        if slopes is None:
            return 0.0
        gradient = problem.pull_back(slopes)[:-1]
    else:
        slopes, gradient = point.slopes, point.gradient[:-1]
    bound = 0.0
    if penalty.l2:
        excess = penalty.excess(gradient)
        bound = max(bound, _loss_bound(problem, slopes) - inner(excess, excess) / (2 * penalty.l2))
    if penalty.l1:
        # Shrunk until the L1 term holds the whole gradient, the slopes make ψ* zero.
        reach = max(1, -gradient.min() / penalty.l1, gradient.max() / penalty.l1_below)
        bound = max(bound, _loss_bound(problem, slopes / reach))
    return bound


def scaled_gradient(point: Point) -> float:
    """The certificate without a penalty, where the dual has no usable point.

    It is the largest entry of the gradient, each taken as if its feature had mean square 1.
    """
    problem, gradient = point.problem, point.gradient
    steepest = np.vstack([problem.penalty.steepest(point.weights, gradient)[:-1], gradient[-1:]])
    sizes = np.sqrt(problem.mean_squares)
    return float(np.abs(steepest[sizes > 0] / sizes[sizes > 0, None]).max())


def _loss_bound(problem: Problem, slopes: Floats) -> float:
    conjugates = problem.loss.conjugates(slopes)
    return -math.inf if conjugates is None else -inner(problem.fractions, conjugates)


def _balanced(point: Point) -> Floats | None:
    """The slopes after a Newton step on the intercept, to first order. Their mean is zero."""
    fractions = point.problem.fractions
    imbalance = np.einsum("i,ik->k", fractions, point.slopes)
    if point.coupling is None:
        hessian = point.curvatures.sum()
        shift = imbalance / hessian if hessian > 0 else imbalance
    else:
        weighted = fractions[:, None] * point.coupling
        hessian = np.diag(weighted.sum(axis=0)) - np.einsum("ik,il->kl", weighted, point.coupling)
        shift = np.linalg.lstsq(hessian, imbalance, rcond=1e-14)[0]
    slopes = point.slopes - point.hessian_times(shift[None, :]) / fractions[:, None]
    left = np.abs(np.einsum("i,ik->k", fractions, slopes)).max()
    # Saturated probabilities leave no curvature with which to take up the imbalance.
    return slopes if left <= 1e-12 * max(np.abs(point.slopes).max(), 1e-3) else None
