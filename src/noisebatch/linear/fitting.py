"""What the estimators fraction: from checked data and settings to coefficients."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from noisebatch.errors import NOT_NEGATIVE, InputError, one_of, whole_from
from noisebatch.linear import validation
from noisebatch.linear.compiling import Floats
from noisebatch.linear.objective.goal import Goal
from noisebatch.linear.objective.losses import Loss
from noisebatch.linear.objective.penalty import Penalty
from noisebatch.linear.objective.problem import Problem
from noisebatch.linear.objective.rows import rows_of
from noisebatch.linear.solvers import SECOND_ORDER, SOLVERS, Record, Solution, solve

Callback = Callable[[Record], object]
# scikit-learn's names are accepted, so that code written for it runs unchanged.
ALIASES = {"sag": "saga"} | dict.fromkeys(
    ("lbfgs", "liblinear", "newton-cg", "newton-cholesky"), "auto"
)
REQUIREMENTS = {
    "solver": one_of(*SOLVERS, *ALIASES),
    "tol": NOT_NEGATIVE,
    "max_iter": whole_from(0),
    "fit_intercept": validation.FLAG,
    "warm_start": validation.FLAG,
}
# The mean of a feature, in its standard deviations, from which a centred copy pays. First-order
# solvers slow down with any mean; Newton's steps only lose precision to a huge one.
OFF_CENTRE, FAR_OFF_CENTRE = 0.3, 30.0
CENTRING_SAMPLE = 256


def without_weightless(matrix: Any, targets: Any, weights: Floats) -> tuple[Any, Any, Floats]:
    """Drops the examples of weight zero, and turns the other weights into fractions."""
    fractions = weights / weights.sum()
    if fractions.all():
        return matrix, targets, fractions
    kept = np.flatnonzero(fractions)
    return matrix[kept], targets[kept], fractions[kept]


def earlier_weights(estimator: Any, features: int, outputs: int) -> Floats | None:
    """The last fit's coefficients and intercepts, if the estimator is to start from them."""
    if not (estimator.warm_start and hasattr(estimator, "coef_")):
        return None
    earlier = estimator.coef_
    earlier = np.atleast_2d(earlier.toarray() if sparse.issparse(earlier) else earlier)
    if earlier.shape != (outputs, features):
        raise InputError(
            f"warm_start: the last fit has coefficients of shape {earlier.shape}, and this data "
            f"needs {(outputs, features)}"
        )
    weights = np.zeros((features + 1, outputs))
    weights[:-1] = earlier.T
    if estimator.fit_intercept:
        weights[-1] = getattr(estimator, "intercept_", 0)
    return weights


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
    solver = ALIASES.get(estimator.solver, estimator.solver)
    centre = _centre(problem, FAR_OFF_CENTRE if solver in SECOND_ORDER else OFF_CENTRE)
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
        warnings.warn(
            f"{solver} stopped after {last.iteration} iterations at a gap of {last.gap:.2g}, "
            f"short of tol={goal.tol:.2g}. {advice}.",
            ConvergenceWarning,
            stacklevel=3,
        )
    return solution


def _centre(problem: Problem, limit: float) -> Any:
    """Rough means of dense features, or None. The intercept takes up any shift exactly."""
    matrix = problem.rows.matrix
    if sparse.issparse(matrix) or not problem.intercept:
        return None
    chosen = np.searchsorted(
        np.cumsum(problem.fractions)[:-1], (np.arange(CENTRING_SAMPLE) + 0.5) / CENTRING_SAMPLE
    )
    sample = matrix[chosen].astype(np.float64)
    means = sample.mean(axis=0)
    return means.astype(matrix.dtype) if (abs(means) > limit * sample.std(axis=0)).any() else None
