"""The loss's Hessian among a few of the weights, as a matrix.

An example's softmax Hessian is the sum, over pairs of classes, of p_k p_l (e_k − e_l)(e_k − e_l)ᵀ.
Most examples are in doubt between few classes, so a sample of these terms stands in well for all.
"""

from itertools import combinations

import numpy as np

from noisebatch.linear.compiling import Floats, Integers
from noisebatch.linear.numerics.sampling import thinned
from noisebatch.linear.objective.problem import Point, Problem

PAIR_COST = 1e5  # what Python adds to each pair of classes, in nanoseconds


def partial_hessian(point: Point, features: Integers, classes: Integers, draws: int) -> Floats:
    """Among the weights with these rows and columns, which are in the weights' own order.

    For one output it is exact. Otherwise it is built from about `draws` terms.
    """
    problem, intercept = point.problem, point.problem.rows.features
    if point.loss.coupling is None:
        hessian = problem.rows.gram(point.loss.curvatures[:, 0], features[features < intercept])
        return hessian if problem.intercept else hessian[:-1, :-1].copy()
    hessian, by_class = np.zeros((len(features),) * 2), point.loss.coupling.T.copy()
    unit = point.loss.curvatures.sum() / 2 / draws
    least = draws // (2 * problem.outputs**2)  # or a rare class's pairs would never get more
    for one, other in combinations(range(problem.outputs), 2):
        own = np.flatnonzero((classes == one) | (classes == other))
        factors = problem.fractions * by_class[one] * by_class[other]
        if not (len(own) and factors.any()):
            continue
        distinct, places = np.unique(features[own], return_inverse=True)
        factors = thinned(factors, max(int(factors.sum() / unit), len(own), least))
        gram = problem.rows.gram(factors, distinct[distinct < intercept])
        signs = np.where(classes[own] == one, 1.0, -1.0)
        hessian[np.ix_(own, own)] += gram[np.ix_(places, places)] * np.outer(signs, signs)
    return hessian


def softmax_hessian(point: Point) -> Floats:
    """The whole of it, exactly, for a few dense rows."""
    problem, p = point.problem, point.loss.coupling
    assert p is not None
    rows = np.ones((len(p), problem.rows.features + problem.intercept))
    rows[:, : problem.rows.features] = problem.rows.matrix
    shape = (rows.shape[1], problem.outputs)
    both = np.einsum("ij,ik->ijk", rows, p * np.sqrt(problem.fractions)[:, None]).reshape(
        len(p), -1
    )
    hessian: Floats = -(both.T @ both)
    # Within a class, p − p² would lose the digits of a probability near 1.
    within = rows.T @ np.einsum("ij,ik->ijk", rows, point.loss.curvatures).reshape(len(p), -1)
    np.einsum("akbk->abk", hessian.reshape(2 * shape))[:] = within.reshape(shape[0], *shape)
    return hessian


def partial_hessian_cost(problem: Problem, size: int, draws: int) -> float:
    rows, outputs = problem.rows, problem.outputs
    if outputs == 1:
        return rows.gram_cost(size)
    pairs, each = outputs * (outputs - 1) / 2, min(2 * size // outputs, rows.features)
    sweeps = min(draws / rows.examples, pairs)
    return sweeps * rows.gram_cost(each) + pairs * (PAIR_COST + 20 * rows.examples + 10 * each**2)
