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
    InputError,
    Requirement,
    between,
    number,
    one_of,
    whole_from,
)
from noisebatch.linear.solvers import SOLVERS

# scikit-learn's names are accepted, so that code written for it runs unchanged.
ANY_PENALTY = ("newton-cd", "newton-cd-gram")
ALIASES = {"sag": "saga"} | dict.fromkeys(
    ("lbfgs", "liblinear", "newton-cg", "newton-cholesky", *ANY_PENALTY), "auto"
)
UNSET = "deprecated"  # scikit-learn's default for a parameter that it is dropping
DEPRECATED = {
    "C": "set alpha to 1/C instead",
    "dual": "leave it out, as it has no effect here",
    "intercept_scaling": "leave it out, as it has no effect here",
}


def _of_type(words: str, *kinds: type) -> Requirement:
    return Requirement(words, lambda value: isinstance(value, kinds))


def _or_none(requirement: Requirement) -> Requirement:
    words, holds = requirement
    return Requirement(f"{words}, or None", lambda value: value is None or holds(value))


def _or_unset(requirement: Requirement) -> Requirement:
    words, holds = requirement
    return Requirement(words, lambda value: _unset(value) or holds(value))


def _unset(value: object) -> bool:
    return isinstance(value, str) and value == UNSET


FLAG = _of_type("True or False", bool, np.bool_)
SHARED = {
    "alpha": NOT_NEGATIVE,
    "l1_ratio": between(0, 1),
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
    "positive": FLAG,
    "copy_X": FLAG,
    "precompute": _of_type("True, False or a matrix", bool, np.bool_, np.ndarray, list, tuple),
    "selection": one_of("cyclic", "random"),
}
LOGISTIC = SHARED | {
    "C": _or_unset(number("positive", lambda value: 0 < value <= math.inf)),
    "dual": _or_unset(FLAG),
    "intercept_scaling": _or_unset(POSITIVE),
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
}


def check(estimator: Any, requirements: dict[str, Requirement]) -> None:
    for name, requirement in requirements.items():
        if not requirement.holds(value := getattr(estimator, name)):  # quicker than `check` alone
            requirement.check(**{name: value})


def solver_of(estimator: Any) -> str:
    return ALIASES.get(estimator.solver, str(estimator.solver))


def alpha_of(model: Any) -> float:
    """The one that a `LogisticRegression` uses, given its older parameter `C`."""
    if _unset(model.C):
        return float(model.alpha)
    if model.alpha != 1:
        raise InputError(f"set alpha or C, not both: alpha={model.alpha} and C={model.C}")
    return 1 / float(model.C)


def warn_of_doubts(model: Any, classes: int) -> None:
    """Warn of the settings of a `LogisticRegression` that scikit-learn warns of or refuses."""
    for message in _deprecations(model):
        warnings.warn(message, FutureWarning, stacklevel=3)
    for message in _refusals(model, classes):
        warnings.warn(message, UserWarning, stacklevel=3)


def _deprecations(model: Any) -> Iterator[str]:
    for name, advice in DEPRECATED.items():
        if not _unset(getattr(model, name)):
            yield f"{name!r} was deprecated by scikit-learn: {advice}"
    if model.solver == "liblinear":
        yield "The solver 'liblinear' was deprecated by scikit-learn: it means 'auto' here"


def _refusals(model: Any, classes: int) -> Iterator[str]:
    solver, ratio = model.solver, model.l1_ratio
    penalised, liblinear = alpha_of(model) > 0, solver == "liblinear"
    if not _unset(model.dual) and model.dual and not liblinear:
        yield f"scikit-learn refuses solver={solver!r} with dual=True. Here dual is ignored"
    too_general = solver not in ANY_PENALTY and ratio not in (0, liblinear)
    beyond = {
        f"l1_ratio={ratio:g}": penalised and too_general,
        "no penalty": not penalised and liblinear,
        f"{classes} classes": classes > 2 and liblinear,
    }
    if solver in ALIASES and (wishes := [wish for wish, found in beyond.items() if found]):
        yield (
            f"scikit-learn refuses solver={solver!r} with {' and '.join(wishes)}. Here "
            f"solver={ALIASES[solver]!r} fits it: name that one to be rid of this warning"
        )
