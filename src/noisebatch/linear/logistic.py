"""Logistic regression, binary and multinomial."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn import linear_model
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from noisebatch.errors import InputError
from noisebatch.linear import fitting, settings, validation
from noisebatch.linear.compiling import Floats, Integers
from noisebatch.linear.objective.compact import compacted
from noisebatch.linear.objective.losses import Logistic, Softmax
from noisebatch.linear.objective.penalty import Penalty
from noisebatch.linear.solvers import Record

RARE = 1e-30  # the starting probability of a class that has no weight


class LogisticRegression(linear_model.LogisticRegression):  # type: ignore[misc]
    """scikit-learn's estimator with compiled solvers. With S the sum of the weights s, it minimises

        (1/S) Σ s_i loss_i + (alpha/S) (l1_ratio ‖w‖₁ + (1 − l1_ratio) ‖w‖² / 2).

    >>> LogisticRegression(alpha=0.1).fit([[0], [1], [3]], ["no", "no", "yes"]).predict([[4]])
    array(['yes'], dtype='<U3')

    Args:
        solver: `auto`, `newton`, `saga`, `svrg`, `katyusha`, `sgd`, `gd` or `fista`.
        tol: the fit ends once the objective is proven to be within this of its minimum, and the
            gradient is well below it.
        C: 1 / `alpha`. scikit-learn has deprecated it.
        dual, intercept_scaling: deprecated too, and without effect.
        n_jobs: accepted, and without effect.

    Attributes:
        dual_gap_: the proven distance of the objective from its minimum.
        history_: a `Record` for the start and for each iteration.
        solver_: the solver that ran, which for a name of scikit-learn's is its stand-in.
    """

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        C: float | str = settings.UNSET,
        l1_ratio: float = 0.0,
        dual: bool | str = settings.UNSET,
        tol: float = 1e-6,
        fit_intercept: bool = True,
        intercept_scaling: float | str = settings.UNSET,
        class_weight: dict[Any, float] | str | None = None,
        random_state: Any = None,
        solver: str = "auto",
        max_iter: int = 1000,
        verbose: int = 0,
        n_jobs: int | None = None,
        warm_start: bool = False,
    ) -> None:
        self.alpha, self.C, self.l1_ratio = alpha, C, l1_ratio
        self.fit_intercept, self.class_weight = fit_intercept, class_weight
        self.solver, self.tol, self.max_iter = solver, tol, max_iter
        self.random_state, self.verbose, self.warm_start = random_state, verbose, warm_start
        self.dual, self.intercept_scaling, self.n_jobs = dual, intercept_scaling, n_jobs

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, callback: fitting.Callback | None = None
    ) -> Self:
        """`callback` is given each `Record` as it is made."""
        settings.check(self, settings.LOGISTIC)
        alpha = settings.alpha_of(self)
        matrix, y = validation.checked_data(self, X, y)
        classes, labels = _classes(y)
        settings.warn_of_doubts(self, len(classes))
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
        strength = alpha / weights.sum()
        penalty = Penalty.of(strength * (1 - self.l1_ratio), strength * self.l1_ratio)
        matrix, labels, fractions = fitting.without_weightless(matrix, labels, weights)
        matrix, kept = compacted(matrix, outputs)
        start = fitting.earlier_weights(self, outputs, kept)
        if start is None:
            start = np.zeros((matrix.shape[1] + 1, outputs))
            if self.fit_intercept and self.max_iter:
                start[-1] = _log_odds(np.bincount(labels, fractions, len(classes)))
        elif outputs > 1 and penalty.smooth:
            # Newton's steps leave each feature's mean over the classes alone, and the best is 0.
            start -= start.mean(axis=1, keepdims=True)
        loss = Logistic(labels) if outputs == 1 else Softmax(labels, outputs)
        callback = callback or (_print if self.verbose else None)
        solution = fitting.fit_weights(self, matrix, loss, fractions, penalty, start, callback)

        fitted, last = solution.weights, solution.history[-1]
        self.classes_, self.solver_ = classes, settings.solver_of(self)
        self.coef_ = fitting.coefficients(fitted, kept, self.n_features_in_, matrix.dtype)
        self.intercept_ = (fitted[-1] - (outputs > 1) * fitted[-1].mean()).astype(matrix.dtype)
        self.n_iter_ = np.array([last.iteration], dtype=np.int32)
        self.dual_gap_, self.history_ = last.gap, solution.history
        return self

    def set_callbacks(self, *callbacks: Any) -> Self:
        """Not supported: it warns, and the callbacks are never called."""
        if callbacks:
            warnings.warn(
                "set_callbacks is not supported, and these callbacks will not be called: "
                "use fit(X, y, callback=function)",
                stacklevel=2,
            )
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.array_api_support, tags.classifier_tags.multi_class = False, True
        return tags


def _classes(y: Any) -> tuple[Any, Integers]:
    """The sorted classes, and each example's place among them."""
    whole = y.dtype.kind in "biu" or (y.dtype.kind == "f" and (y == np.floor(y)).all())
    if whole:  # two labels are the usual case, and finding them needs no sort
        classes = np.array([y.min(), y.max()])
        upper = y == classes[1]
        if ((y == classes[0]) ^ upper).all():
            return classes, upper.astype(np.intp)
    classes = np.unique(y)
    # This check is slow, and has nothing to say about whole numbers that repeat.
    if not whole or 2 * len(classes) > len(y):
        check_classification_targets(y)
    if len(classes) < 2:
        raise InputError(f"y must have at least 2 classes, and has only one class: {classes[0]}")
    return classes, classes.searchsorted(y)


def _log_odds(frequencies: Any) -> Floats:
    """The best intercepts while all coefficients are zero."""
    logs: Floats = np.log(np.maximum(frequencies, RARE))
    return np.diff(logs) if len(logs) == 2 else logs - logs.mean()


def _print(record: Record) -> None:
    print(f"iteration {record.iteration}: objective {record.objective:.10g}, gap {record.gap:.2g}")
