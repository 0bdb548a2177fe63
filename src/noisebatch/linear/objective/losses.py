"""The losses, as functions of the margins z = aW + b, which have one row for each example.

A slope is a loss's derivative in z. Steps on one example take theirs from `turn_into_slopes`. A
whole pass takes them from `Loss.evaluate`, where NumPy's exp does the heavy part.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from noisebatch.linear.compiling import Floats, Integers, inlined, kernel, summing_kernel
from noisebatch.linear.objective.penalty import inner

SQUARES, LOGISTIC, SOFTMAX = range(3)
ATANH_SERIES = 2 / np.arange(31, 0, -2)  # enough terms for float64


@inlined
def turn_into_slopes(loss: int, margins: Floats, outputs: int, target: float) -> None:
    """Replace one example's margins by their slopes."""
    if outputs > 1:
        top, total = margins[0], 0.0
        for k in range(outputs):
            top = max(top, margins[k])
        for k in range(outputs):
            margins[k] = math.exp(margins[k] - top)
            total += margins[k]
        for k in range(outputs):
            margins[k] = margins[k] / total - (k == target)
    elif loss == LOGISTIC:
        sign = 2 * target - 1
        margins[0] = -sign / (1 + math.exp(sign * margins[0]))
    else:
        margins[0] -= target


class Evaluation(NamedTuple):
    """The mean loss, and a row for each example. All but `coupling` are times its fraction.

    Attributes:
        pulls: the slopes.
        curvatures: the diagonal of the example's Hessian in its margins.
        coupling: p, where the outputs interact and that Hessian is diag(p) − ppᵀ.
    """

    value: float
    pulls: Floats
    curvatures: Floats
    coupling: Floats | None = None


class Loss(ABC):
    """One loss on given targets. `classes` is None for one output, which kernels compile apart."""

    name: str
    code: int
    classes: int | None = None

    def __init__(self, targets: Floats) -> None:
        self.targets = np.array(targets, dtype=np.float64)

    def among(self, examples: Integers) -> Loss:
        return type(self)(self.targets[examples])

    @abstractmethod
    def evaluate(self, margins: Floats, fractions: Floats) -> Evaluation: ...


class Squares(Loss):
    """½ (z − y)²."""

    name, code = "squares", SQUARES

    def evaluate(self, margins: Floats, fractions: Floats) -> Evaluation:
        errors = margins[:, 0] - self.targets
        pulls = fractions * errors
        return Evaluation(inner(pulls, errors) / 2, pulls[:, None], fractions[:, None])


class Logistic(Loss):
    """log(1 + exp(z)) − yz, for y of 0 or 1."""

    name, code = "logistic", LOGISTIC

    def evaluate(self, margins: Floats, fractions: Floats) -> Evaluation:
        odds, curvatures = np.copysign(margins, -1.0), np.empty(margins.shape)
        arrays = (margins.ravel(), np.exp(odds, out=odds).ravel(), curvatures.ravel())
        return Evaluation(_finish_logistic(self.targets, fractions, *arrays), odds, curvatures)


@summing_kernel
def _finish_logistic(
    targets: Floats, fractions: Floats, margins: Floats, odds: Floats, curvatures: Floats
) -> float:
    """Turns the odds, exp(−|z|), into the pulls."""
    total = 0.0
    for i in range(len(margins)):
        wrong_way, likelier = 1 - 2 * targets[i], 1 / (1 + odds[i])
        error, rarer = wrong_way * margins[i], odds[i] * likelier
        total += fractions[i] * (_log1p(odds[i]) + (error if error > 0 else 0.0))
        odds[i] = fractions[i] * wrong_way * (likelier if error > 0 else rarer)
        curvatures[i] = fractions[i] * likelier * rarer
    return total


@inlined
def _log1p(x: float) -> float:
    """For x from 0 to 1, as 2 atanh(x / (2 + x)). Unlike the C library's, it can be vectorised."""
    ratio, total = x / (2 + x), 0.0
    for term in range(len(ATANH_SERIES)):
        total = total * (ratio * ratio) + ATANH_SERIES[term]
    return total * ratio


class Softmax(Loss):
    """log Σ exp(z_k) − z_y, for y from 0 to `classes` − 1."""

    name, code = "softmax", SOFTMAX

    def __init__(self, targets: Floats, classes: int) -> None:
        super().__init__(targets)
        self.classes: int = classes

    def among(self, examples: Integers) -> Loss:
        return Softmax(self.targets[examples], self.classes)

    def evaluate(self, margins: Floats, fractions: Floats) -> Evaluation:
        shape, beyond = margins.shape, np.empty(len(margins))
        odds, pulls, curvatures = np.empty(shape), np.empty(shape), np.empty(shape)
        behind = _subtract_largest(margins, self.targets, fractions, odds)
        _finish_softmax(np.exp(odds, out=odds), self.targets, fractions, pulls, curvatures, beyond)
        value = behind + inner(fractions, np.log1p(beyond, out=beyond))
        return Evaluation(value, pulls, curvatures, odds)


@kernel
def _subtract_largest(margins: Floats, targets: Floats, fractions: Floats, out: Floats) -> float:
    """Returns by how much the labels' margins are behind the largest, on average."""
    behind = 0.0
    for i in range(len(margins)):
        top = margins[i, 0]
        for k in range(margins.shape[1]):
            top = margins[i, k] if margins[i, k] > top else top
        for k in range(margins.shape[1]):
            out[i, k] = margins[i, k] - top
        behind -= fractions[i] * out[i, np.uintp(targets[i])]
    return behind


@kernel
def _finish_softmax(
    odds: Floats,
    targets: Floats,
    fractions: Floats,
    pulls: Floats,
    curvatures: Floats,
    beyond: Floats,
) -> None:
    """Turns the odds into probabilities. `beyond` gets their sum less 1.

    The label's are kept apart, so that a probability near 1 loses no digit of its complement.
    """
    for i in range(len(odds)):
        label, others = np.uintp(targets[i]), 0.0
        for k in range(odds.shape[1]):
            others += odds[i, k] * (k != targets[i])
        beyond[i], scale = others + (odds[i, label] - 1), 1 / (others + odds[i, label])
        for k in range(odds.shape[1]):
            odds[i, k] = p = odds[i, k] * scale
            pulls[i, k], curvatures[i, k] = fractions[i] * p, fractions[i] * p * (1 - p)
        pulls[i, label] = -fractions[i] * others * scale
        curvatures[i, label] = -pulls[i, label] * odds[i, label]
