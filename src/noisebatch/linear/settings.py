"""What the estimators' settings must be, and which of them earn a warning."""

import math
import warnings
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np

from noisebatch.errors import (
    NOT_NEGATIVE,
    POSITIVE,
    Requirement,
    between,
    number,
    one_of,
    whole_from,
)
from noisebatch.linear.solvers import SOLVERS

# scikit-learn's names are accepted, so that code written for it runs unchanged.
ALIASES = {"sag": "saga"} | dict.fromkeys(
    ("lbfgs", "liblinear", "newton-cg", "newton-cholesky"), "auto"
)


def _of_type(words: str, *kinds: type) -> Requirement:
    return Requirement(words, lambda value: isinstance(value, kinds))


def _or_none(requirement: Requirement) -> Requirement:
    words, holds = requirement
    return Requirement(f"{words}, or None", lambda value: value is None or holds(value))


FLAG = _of_type("True or False", bool, np.bool_)
SHARED = {
    "solver": one_of(*SOLVERS, *ALIASES),
    "tol": NOT_NEGATIVE,
    "max_iter": whole_from(0),
    "fit_intercept": FLAG,
    "warm_start": FLAG,
    "random_state": Requirement(
        "a whole number from 0 to 2**32 - 1, a RandomState or None",
        lambda value: (
            isinstance(value, np.random.RandomState | None)
            or (isinstance(value, Integral) and 0 <= int(value) < 2**32)
        ),
    ),
}
ELASTIC_NET = SHARED | {
    "alpha": NOT_NEGATIVE,
    "l1_ratio": between(0, 1),
    "positive": FLAG,
    "copy_X": FLAG,
    "precompute": _of_type("True, False or a matrix", bool, np.bool_, np.ndarray, list, tuple),
    "selection": one_of("cyclic", "random"),
}
LOGISTIC = SHARED | {
    "C": number("positive", lambda value: 0 < value <= math.inf),
    "penalty": one_of("l2", "l1", "elasticnet", None, "deprecated"),
    "l1_ratio": _or_none(between(0, 1)),
    "dual": FLAG,
    "intercept_scaling": POSITIVE,
    "class_weight": _or_none(
        Requirement(
            "a dict or 'balanced'",
            lambda value: isinstance(value, dict) or str(value) == "balanced",
        )
    ),
    "verbose": Requirement(
        "a whole number of at least 0",
        lambda value: FLAG.holds(value) or whole_from(0).holds(value),
    ),
    "n_jobs": _or_none(_of_type("a whole number", Integral)),
}


def check(estimator: Any, requirements: dict[str, Requirement]) -> None:
    for name, requirement in requirements.items():
        requirement.check(**{name: getattr(estimator, name)})


def l1_ratio_of(model: Any) -> float:
    """The one that a `LogisticRegression` uses, given its older parameter `penalty`."""
    if model.penalty == "elasticnet":
        between(0, 1).check(l1_ratio=model.l1_ratio)
    return float({"l1": 1, "l2": 0}.get(model.penalty, model.l1_ratio or 0))


def warn_of_doubts(model: Any, classes: int) -> None:
    """Warn of the settings of a `LogisticRegression` that scikit-learn warns of or refuses."""
    for message in _deprecations(model):
        warnings.warn(message, FutureWarning, stacklevel=3)
    for message in _conflicts(model, classes):
        warnings.warn(message, UserWarning, stacklevel=3)


def _deprecations(model: Any) -> Iterator[str]:
    if model.penalty != "deprecated":
        yield "'penalty' was deprecated by scikit-learn: set l1_ratio, or C=inf for no penalty"
    elif model.l1_ratio is None:
        yield "'l1_ratio=None' was deprecated by scikit-learn: set it to 0"
    if model.n_jobs is not None:
        yield "'n_jobs' has no effect, and scikit-learn is dropping it: leave it out"


def _conflicts(model: Any, classes: int) -> Iterator[str]:
    solver, ratio = model.solver, l1_ratio_of(model)
    if model.penalty in ("l1", "l2") and model.l1_ratio != ratio:
        yield f"penalty={model.penalty!r} overrides l1_ratio={model.l1_ratio}"
    if model.penalty is None and (model.C != 1 or 0 < ratio < 1):
        yield "penalty=None overrides C and l1_ratio"
    unpenalised, liblinear = model.penalty is None or math.inf == model.C, solver == "liblinear"
    beyond = {
        "dual=True": model.dual and not liblinear,
        f"l1_ratio={ratio:g}": not unpenalised and ratio not in (0, liblinear),
        "no penalty": unpenalised and liblinear,
        f"{classes} classes": classes > 2 and liblinear,
    }
    if solver in ALIASES and (wishes := [wish for wish, found in beyond.items() if found]):
        yield (
            f"scikit-learn refuses solver={solver!r} with {' and '.join(wishes)}. Here "
            f"solver={ALIASES[solver]!r} fits it: name that one to be rid of this warning"
        )
