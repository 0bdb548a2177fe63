"""Least squares with L1 and L2 penalties."""

from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn import linear_model

from noisebatch.errors import InputError
from noisebatch.linear import fitting, settings, validation
from noisebatch.linear.objective.compact import compacted
from noisebatch.linear.objective.losses import Squares
from noisebatch.linear.objective.penalty import Penalty, inner


class ElasticNet(linear_model.ElasticNet):  # type: ignore[misc]
    """scikit-learn's estimator with compiled solvers. With S the sum of the weights s, it minimises

        (1/2S) Σ s_i (y_i − a_i w − b)² + alpha (l1_ratio ‖w‖₁ + (1 − l1_ratio) ‖w‖² / 2).

    `l1_ratio=1` is the lasso, and `l1_ratio=0` is ridge regression.

    >>> ElasticNet(alpha=0.1, l1_ratio=1).fit([[0.0], [1.0], [2.0]], [0, 1, 2]).coef_.round(2)
    array([0.85])

    Args:
        solver: `auto`, `newton`, `saga`, `svrg`, `katyusha`, `sgd`, `gd` or `fista`.
        tol: the fit ends once the objective is proven to be within `tol` times the variance of y
            (without an intercept, its mean square) of its minimum, and the coefficients have
            settled.
        precompute, copy_X, selection: accepted, and without effect. X is never changed.

    Attributes:
        dual_gap_, history_: as for `LogisticRegression`. With several targets, these and
            `n_iter_` have an entry for each.
    """

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 0.5,
        fit_intercept: bool = True,
        precompute: Any = False,
        max_iter: int = 1000,
        copy_X: bool = True,
        tol: float = 1e-6,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
        solver: str = "auto",
    ) -> None:
        self.alpha, self.l1_ratio = alpha, l1_ratio
        self.fit_intercept, self.positive = fit_intercept, positive
        self.solver, self.tol, self.max_iter = solver, tol, max_iter
        self.random_state, self.warm_start = random_state, warm_start
        self.precompute, self.copy_X, self.selection = precompute, copy_X, selection

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        check_input: bool = True,
        *,
        callback: fitting.Callback | None = None,
    ) -> Self:
        """`callback` is given each `Record` as it is made. The input is always checked."""
        settings.check(self, settings.ELASTIC_NET)
        matrix, y = validation.checked_data(self, X, y, multi_output=True, y_numeric=True)
        columns = np.asarray(y.toarray() if sparse.issparse(y) else y, dtype=np.float64)
        if not np.isfinite(columns).all():
            raise InputError("y holds a value that is missing or not finite")
        columns = columns.reshape(len(columns), -1)
        outputs = columns.shape[1]
        validation.check_size(matrix.shape, outputs)
        weights = validation.checked_weights(sample_weight, len(columns))
        matrix, columns, fractions = fitting.without_weightless(matrix, columns, weights)
        penalty = Penalty.of(
            self.alpha * (1 - self.l1_ratio), self.alpha * self.l1_ratio, self.positive
        )
        matrix, kept = compacted(matrix, 1)
        earlier, features = fitting.earlier_weights(self, outputs, kept), matrix.shape[1]
        fitted, solutions = np.zeros((features + 1, outputs)), []
        for k, targets in enumerate(columns.T):
            # Taken from the first target, the mean of a constant is exact.
            mean = targets[0] + inner(fractions, targets - targets[0]) if self.fit_intercept else 0
            loss, start = Squares(targets - mean), np.zeros((features + 1, 1))
            variance = inner(fractions * loss.targets, loss.targets)
            if earlier is not None and variance:
                start[:, 0] = np.maximum(earlier[:, k], 0 if self.positive else -np.inf)
                start[-1] = earlier[-1, k] - mean
            solution = fitting.fit_weights(
                self, matrix, loss, fractions, penalty, start, callback, variance
            )
            fitted[:, k] = solution.weights[:, 0]
            fitted[-1, k] += mean
            solutions.append(solution)

        def each(values: Any) -> Any:
            return values[0] if outputs == 1 else values

        self.coef_ = each(fitting.coefficients(fitted, kept, self.n_features_in_, matrix.dtype))
        intercepts = fitted[-1].astype(matrix.dtype)
        self.intercept_ = intercepts if y.ndim == 2 and self.fit_intercept else intercepts[0]
        self.n_iter_ = each([solution.history[-1].iteration for solution in solutions])
        self.dual_gap_ = each(np.array([solution.history[-1].gap for solution in solutions]))
        self.history_ = each([solution.history for solution in solutions])
        return self
