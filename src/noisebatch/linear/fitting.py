"""What the estimators share: from checked data and settings to coefficients."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from noisebatch.errors import InputError
from noisebatch.linear.compiling import Floats, kernel
from noisebatch.linear.objective.compact import Kept
from noisebatch.linear.objective.goal import Goal
from noisebatch.linear.objective.losses import Loss
from noisebatch.linear.objective.penalty import Penalty
from noisebatch.linear.objective.problem import Problem
from noisebatch.linear.objective.rows import rows_of
from noisebatch.linear.settings import solver_of
from noisebatch.linear.solvers import SECOND_ORDER, Record, Solution, solve

Callback = Callable[[Record], object]
# The mean of a feature, in its standard deviations, from which a centred copy pays, and how many
# examples it takes to tell. First-order solvers slow down with any mean; Newton's steps only lose
# precision to a huge one.
OFF_CENTRE, FAR_OFF_CENTRE = (0.3, 256), (30.0, 32)


def without_weightless(matrix: Any, targets: Any, weights: Floats) -> tuple[Any, Any, Floats]:
    """Drops the examples of weight zero, and turns the other weights into fractions."""
    fractions = weights / weights.sum()
    if fractions.all():
        return matrix, targets, fractions
    kept = np.flatnonzero(fractions)
    return matrix[kept], targets[kept], fractions[kept]


def earlier_weights(estimator: Any, outputs: int, kept: Kept) -> Floats | None:
    """The last fit's coefficients and intercepts, if the estimator is to start from them."""
    if not (estimator.warm_start and hasattr(estimator, "coef_")):
        return None
    earlier, shape = estimator.coef_, (outputs, estimator.n_features_in_)
    earlier = np.atleast_2d(earlier.toarray() if sparse.issparse(earlier) else earlier)
    if earlier.shape != shape:
        raise InputError(
            f"warm_start: the last fit has coefficients of shape {earlier.shape}, and this data "
            f"needs {shape}"
        )
    weights = np.vstack([earlier.T[kept], np.zeros(outputs)]).astype(np.float64, order="C")
    if estimator.fit_intercept:
        weights[-1] = getattr(estimator, "intercept_", 0)
    if not np.isfinite(weights).all():
        raise InputError("warm_start: the last fit's coefficients are not all finite")
    return weights


def coefficients(weights: Floats, kept: Kept, features: int, dtype: Any) -> Any:
    """With a row for each output. Predictions read it by column, so that is how it is laid out."""
    widened = np.zeros((features, weights.shape[1]), dtype)
    widened[kept] = weights[:-1]
    return widened.T


def fit_weights(
    estimator: Any,
    matrix: Any,
    loss: Loss,
    fractions: Floats,
    penalty: Penalty,
    start: Floats,
    callback: Callback | None,
    unit: float = 1.0,
) -> Solution:
    """Solve with the estimator's settings, and warn if the gap stays above `tol` · `unit`."""
    problem = Problem(rows_of(matrix), loss, penalty, fractions, bool(estimator.fit_intercept))
    solver = solver_of(estimator)
    centre = _centre(problem, *(FAR_OFF_CENTRE if solver in SECOND_ORDER else OFF_CENTRE))
    if centre is not None:
        problem = replace(problem, rows=rows_of(matrix - centre))
        start = np.vstack([start[:-1], start[-1] + centre @ start[:-1]])

    def seed() -> np.random.Generator:
        return np.random.default_rng(check_random_state(estimator.random_state).randint(2**31 - 1))

    goal = Goal(estimator.tol, unit, gap_only=solver == "sgd")
    solution = solve(problem, solver, start, goal, estimator.max_iter, seed, callback)
    if centre is not None:
        solution.weights[-1] -= centre @ solution.weights[:-1]
    if (last := solution.history[-1]).gap > goal.tol * unit or solution.cut_short:
        advice = "Rounding allows no better here, so raise tol, or drop a negligible penalty"
        if solution.cut_short:
            advice = "Raise max_iter or tol" + ("" if solver in SECOND_ORDER else ", or try auto")
        short = (
            "short of" if last.gap > goal.tol * unit else "with coefficients still too rough for"
        )
        warnings.warn(
            f"{solver} stopped after {last.iteration} iterations at a gap of {last.gap:.2g}, "
            f"{short} tol={goal.tol:.2g}. {advice}.",
            ConvergenceWarning,
            stacklevel=3,
        )
    return solution


def _centre(problem: Problem, limit: float, draws: int) -> Any:
    """Rough means of dense features, or None. The intercept takes up any shift exactly."""
    matrix = problem.rows.matrix
    if sparse.issparse(matrix) or not problem.intercept:
        return None
    means, squares = np.zeros(matrix.shape[1]), np.zeros(matrix.shape[1])
    off = _off_centre(matrix, problem.fractions, limit, draws, means, squares)
    return means.astype(matrix.dtype) if off else None


@kernel
def _off_centre(
    matrix: Any, fractions: Floats, limit: float, draws: int, means: Floats, squares: Floats
) -> bool:
    """Welford's sums over evenly spaced draws, and whether a mean is beyond the limit."""
    i, reached, off = 0, fractions[0], False
    for t in range(draws):
        while reached < (t + 0.5) / draws and i < len(fractions) - 1:
            i += 1
            reached += fractions[i]
        share = 1 / (t + 1)
        for j in range(len(means)):
            step = matrix[i, j] - means[j]
            means[j] += step * share
            squares[j] += step * step * (1 - share)
    for j in range(len(means)):
        off |= draws * means[j] * means[j] > limit * limit * squares[j]
    return off
