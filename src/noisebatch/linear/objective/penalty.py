"""ψ(w) = (l2/2)‖w‖² + l1‖w‖₁, with w ≥ 0 if asked."""

import math
from typing import NamedTuple

from noisebatch.linear.compiling import Floats, inlined, kernel, summing_kernel


class Penalty(NamedTuple):
    """`l1_below` is the L1 slope for negative weights: `l1`, or infinite to forbid them."""

    l2: float
    l1: float
    l1_below: float

    @classmethod
    def of(cls, l2: float, l1: float, positive: bool = False) -> Penalty:
        return cls(float(l2), float(l1), math.inf if positive else float(l1))

    @property
    def smooth(self) -> bool:
        return self.l1_below == 0

    def value(self, weights: Floats) -> float:
        return _value(weights.ravel(), self.l2, self.l1)

    def steepest(self, weights: Floats, gradient: Floats, penalised: int) -> Floats:
        """The smallest subgradient of loss + ψ, from the loss's gradient. The first `penalised`
        entries are under ψ."""
        steepest = gradient.copy()
        _add_penalty(weights.ravel(), steepest.ravel(), penalised, *self)
        return steepest


@summing_kernel
def _value(weights: Floats, l2: float, l1: float) -> float:
    total = 0.0
    for j in range(len(weights)):
        total += abs(weights[j]) * (0.5 * l2 * abs(weights[j]) + l1)
    return total


@kernel
def _add_penalty(
    weights: Floats, gradient: Floats, penalised: int, l2: float, l1: float, l1_below: float
) -> None:
    for j in range(penalised):
        # At zero, the L1 term holds as much of the gradient as it can.
        weight, held = weights[j], min(max(gradient[j], -l1), l1_below)
        pull = gradient[j] + l2 * weight
        gradient[j] = pull - (-l1 if weight > 0 else l1 if weight < 0 else held)


NO_PENALTY = Penalty(0.0, 0.0, 0.0)


@inlined
def threshold(value: float, step: float, penalty: Penalty) -> float:
    """The L1 term's part of `prox`."""
    return value - min(max(value, -step * penalty.l1_below), step * penalty.l1)


@inlined
def prox(value: float, step: float, penalty: Penalty) -> float:
    """argmin over w of ψ(w) + (w − value)² / (2 step)."""
    return threshold(value, step, penalty) / (1 + step * penalty.l2)


@kernel
def descend(weights: Floats, gradient: Floats, steps: Floats, penalty: Penalty) -> None:
    """A proximal gradient step in place. The last row is the intercept, which has no penalty."""
    for j in range(len(weights)):
        own = penalty if j < len(weights) - 1 else NO_PENALTY
        for k in range(weights.shape[1]):
            weights[j, k] = prox(weights[j, k] - steps[j] * gradient[j, k], steps[j], own)


@summing_kernel
def _inner(left: Floats, right: Floats) -> float:
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


def inner(left: Floats, right: Floats) -> float:
    """Σ left · right. BLAS would wake its threads, which then spin on the cores that we use."""
    return _inner(left.ravel(), right.ravel())
