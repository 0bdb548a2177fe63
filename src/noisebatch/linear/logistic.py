"""Logistic regression, binary and multinomial."""

import math
from typing import Any, Self

import numpy as np
from sklearn import linear_model
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from noisebatch.errors import InputError, between, number, one_of
from noisebatch.linear import fitting, validation
from noisebatch.linear.compiling import Floats, Integers
from noisebatch.linear.objective.losses import Logistic, Softmax
from noisebatch.linear.objective.penalty import Penalty
from noisebatch.linear.solvers import Record

RARE = 1e-30  # the starting probability of a class that has no weight


class LogisticRegression(linear_model.LogisticRegression):  # type: ignore[misc]
    """scikit-learn's estimator with compiled solvers. With S the sum of the weights s, it minimises

        (1/S) Σ s_i loss_i + (l1_ratio ‖w‖₁ + (1 − l1_ratio) ‖w‖² / 2) / (S C).

    >>> LogisticRegression(C=10).fit([[0.0], [1.0], [3.0]], ["no", "no", "yes"]).predict([[4.0]])
    array(['yes'], dtype='<U3')

    Args:
        solver: `auto`, `newton`, `saga`, `svrg`, `katyusha`, `sgd`, `gd` or `fista`.
        tol: the fit ends once the objective is proven to be within this of its minimum.
        penalty: the older way to set `l1_ratio`: `l2`, `l1`, `elasticnet`, or None for no penalty.
        dual, intercept_scaling, n_jobs: accepted, and without effect.

    Attributes:
        dual_gap_: the proven distance of the objective from its minimum.
        history_: a `Record` for the start and for each iteration.
    """

    def __init__(
        self,
        penalty: str | None = "deprecated",
        *,
        C: float = 1.0,
        l1_ratio: float | None = 0.0,
        dual: bool = False,
        tol: float = 1e-6,
        fit_intercept: bool = True,
        intercept_scaling: float = 1,
        class_weight: dict[Any, float] | str | None = None,
        random_state: Any = None,
        solver: str = "auto",
        max_iter: int = 1000,
        verbose: int = 0,
        warm_start: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        self.penalty, self.C, self.l1_ratio = penalty, C, l1_ratio
        self.fit_intercept, self.class_weight = fit_intercept, class_weight
        self.solver, self.tol, self.max_iter = solver, tol, max_iter
        self.random_state, self.verbose, self.warm_start = random_state, verbose, warm_start
        self.dual, self.intercept_scaling, self.n_jobs = dual, intercept_scaling, n_jobs

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, callback: fitting.Callback | None = None
    ) -> Self:
        """`callback` is given each `Record` as it is made."""
        l1_ratio = self._checked_l1_ratio()
        matrix, y = validation.checked_data(self, X, y)
        classes, labels = _classes(y)
        outputs = 1 if len(classes) == 2 else len(classes)
        validation.check_size(matrix.shape, outputs)
        weights = validation.checked_weights(sample_weight, len(y))
        if self.class_weight is not None:
            by_class = compute_class_weight(
                self.class_weight, classes=classes, y=y, sample_weight=weights
            )
            # A class whose examples all have weight zero is "balanced" by an infinite factor.
            factors = np.where(weights > 0, by_class[labels], 0)
            weights = validation.checked_weights(weights * factors, len(y))
        strength = 0.0 if self.penalty is None else 1 / (self.C * weights.sum())
        penalty = Penalty.of(strength * (1 - l1_ratio), strength * l1_ratio)
        matrix, labels, fractions = fitting.without_weightless(matrix, labels, weights)
        start = fitting.earlier_weights(self, matrix.shape[1], outputs)
        if start is None:
            start = np.zeros((matrix.shape[1] + 1, outputs))
            if self.fit_intercept:
                start[-1] = _log_odds(np.bincount(labels, fractions, len(classes)))
        loss = Logistic(labels) if outputs == 1 else Softmax(labels, outputs)
        callback = callback or (_print if self.verbose else None)
        solution = fitting.fit_weights(self, matrix, loss, fractions, penalty, start, callback)

        fitted, last = solution.weights, solution.history[-1]
        self.classes_ = classes
        self.coef_ = fitted[:-1].T.astype(matrix.dtype, order="C")
        self.intercept_ = (fitted[-1] - (outputs > 1) * fitted[-1].mean()).astype(matrix.dtype)
        self.n_iter_ = np.array([last.iteration], dtype=np.int32)
        self.dual_gap_, self.history_ = last.gap, solution.history
        return self

    def _checked_l1_ratio(self) -> float:
        validation.check_parameters(
            self,
            C=number("positive", lambda value: 0 < value <= math.inf),
            penalty=one_of("l2", "l1", "elasticnet", None, "deprecated"),
            **fitting.REQUIREMENTS,
        )
        if self.penalty == "l1":
            return 1.0
        if self.penalty == "l2" or (self.l1_ratio is None and self.penalty != "elasticnet"):
            return 0.0
        validation.check_parameters(self, l1_ratio=between(0, 1))
        return float(self.l1_ratio or 0)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.array_api_support, tags.classifier_tags.multi_class = False, True
        return tags


def _classes(y: Any) -> tuple[Any, Integers]:
    """The sorted classes, and each example's place among them."""
    classes = np.unique(y)
    # Two labels are the usual case, and checking them alone saves a second sort of them all.
    check_classification_targets(classes if len(classes) == 2 else y)
    if len(classes) < 2:
        raise InputError(f"y must have at least 2 classes, and has only one class: {classes[0]}")
    if len(classes) == 2:
        return classes, (y == classes[1]).astype(np.intp)
    return classes, classes.searchsorted(y)


def _log_odds(frequencies: Any) -> Floats:
    """The best intercepts while all coefficients are zero."""
    logs: Floats = np.log(np.maximum(frequencies, RARE))
    return np.diff(logs) if len(logs) == 2 else logs - logs.mean()


def _print(record: Record) -> None:
    print(f"iteration {record.iteration}: objective {record.objective:.10g}, gap {record.gap:.2g}")
