"""The losses, as functions of the margins z = aW + b, which have one row for each example.

A slope is a loss's derivative in z. Every solver takes its slopes from `turn_into_slopes`.
"""

import math
from abc import ABC, abstractmethod

import numpy as np

from noisebatch.linear.compiling import Floats, inlined, kernel

SQUARES, LOGISTIC, SOFTMAX = range(3)
TINY = 1e-300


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


@kernel
def _fill_slopes(
    loss: int, margins: Floats, classes: int | None, targets: Floats, slopes: Floats, own: Floats
) -> None:
    outputs = 1 if classes is None else classes
    for i in range(len(margins)):
        for k in range(outputs):
            own[k] = margins[i, k]
        turn_into_slopes(loss, own, outputs, targets[i])
        for k in range(outputs):
            slopes[i, k] = own[k]


class Loss(ABC):
    """One loss on given targets. `classes` is None for one output, which kernels compile apart."""

    name: str
    code: int
    classes: int | None = None

    def __init__(self, targets: Floats) -> None:
        self.targets = np.array(targets, dtype=np.float64)

    def slopes(self, margins: Floats) -> Floats:
        slopes, own = np.empty_like(margins), np.empty(margins.shape[1])
        _fill_slopes(self.code, margins, self.classes, self.targets, slopes, own)
        return slopes

    @abstractmethod
    def values(self, margins: Floats) -> Floats:
        """Each example's loss."""

    @abstractmethod
    def conjugates(self, slopes: Floats) -> Floats | None:
        """Each example's Fenchel conjugate, or None if a slope is outside its domain."""

    @abstractmethod
    def curvatures(self, slopes: Floats) -> Floats:
        """The diagonal of each example's Hessian, at the margins that gave these slopes."""

    def coupling(self, slopes: Floats) -> Floats | None:
        """p, where the outputs interact and an example's Hessian is diag(p) − ppᵀ."""
        return None


class Squares(Loss):
    """½ (z − y)²."""

    name, code = "squares", SQUARES

    def values(self, margins: Floats) -> Floats:
        return 0.5 * (margins[:, 0] - self.targets) ** 2

    def conjugates(self, slopes: Floats) -> Floats:
        return slopes[:, 0] * (0.5 * slopes[:, 0] + self.targets)

    def curvatures(self, slopes: Floats) -> Floats:
        return np.ones_like(slopes)


class Logistic(Loss):
    """log(1 + exp(z)) − yz, for y of 0 or 1."""

    name, code = "logistic", LOGISTIC

    def __init__(self, targets: Floats) -> None:
        super().__init__(targets)
        self._wrong_way = 1 - 2 * self.targets

    def values(self, margins: Floats) -> Floats:
        error = self._wrong_way * margins[:, 0]
        values: Floats = np.maximum(error, 0) + np.log1p(np.exp(-np.abs(error)))
        return values

    def conjugates(self, slopes: Floats) -> Floats | None:
        wrong = self._wrong_way * slopes[:, 0]  # the probability of the wrong label
        if wrong.min() < 0 or wrong.max() > 1:
            return None
        return _x_log_x(wrong) + _x_log_x(1 - wrong)

    def curvatures(self, slopes: Floats) -> Floats:
        return _variances(slopes)


class Softmax(Loss):
    """log Σ exp(z_k) − z_y, for y from 0 to `classes` − 1."""

    name, code = "softmax", SOFTMAX

    def __init__(self, targets: Floats, classes: int) -> None:
        super().__init__(targets)
        self.classes = classes
        self._labelled = np.arange(len(targets)), self.targets.astype(np.intp)

    def values(self, margins: Floats) -> Floats:
        by_class = margins.T.copy()  # NumPy reduces a short last axis slowly
        by_class -= by_class.max(axis=0)
        own = by_class.T[self._labelled]
        values: Floats = np.log(np.exp(by_class, out=by_class).sum(axis=0)) - own
        return values

    def conjugates(self, slopes: Floats) -> Floats | None:
        probabilities = self.coupling(slopes)
        if probabilities.min() < 0:
            return None
        conjugates: Floats = np.einsum("ik->i", _x_log_x(probabilities))
        return conjugates

    def curvatures(self, slopes: Floats) -> Floats:
        return _variances(slopes)

    def coupling(self, slopes: Floats) -> Floats:
        probabilities = slopes.copy()
        probabilities[self._labelled] += 1
        return probabilities


def _variances(slopes: Floats) -> Floats:
    """p (1 − p), where a slope's size is p or 1 − p."""
    sizes: Floats = np.abs(slopes)
    return sizes * (1 - sizes)


def _x_log_x(x: Floats) -> Floats:
    return x * np.log(x + TINY)
