"""The step-size rules, shared by the torch optimizers and the compiled solvers."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

# The largest second derivative of each loss in a linear model's outputs.
LOSS_CURVATURE = {"logistic": 0.25, "softmax": 0.5, "squares": 1.0}
POWER_ITERATIONS, POWER_TOLERANCE = 100, 1e-4


@dataclass(frozen=True)
class Smoothness:
    """The constants of f = (1/n) Σ f_i, with the L2 penalty inside each f_i.

    Attributes:
        worst: L_max, the smoothness of the steepest f_i.
        whole: L_f, the smoothness of f.
        convexity: μ, the strong convexity that the penalty guarantees.
    """

    examples: int
    worst: float
    whole: float
    convexity: float

    def at(self, batch: int) -> float:
        """L(B), the expected smoothness of a batch: L_max for one example, L_f for all."""
        n, size = self.examples, min(batch, self.examples)
        if n == 1:
            return self.worst
        return (n * (size - 1) * self.whole + (n - size) * self.worst) / (size * (n - 1))


def linear_smoothness(rows: Any, loss: str, l2: float, bias: bool) -> Smoothness:
    """For a linear model on `rows`, a NumPy or SciPy array with one example in each row."""
    largest = float((rows * rows).sum(axis=1).max()) + bias
    curvature, top = LOSS_CURVATURE[loss], top_eigenvalue(rows, bias)
    return Smoothness(rows.shape[0], curvature * largest + l2, curvature * top + l2, l2)


def top_eigenvalue(rows: Any, bias: bool) -> float:
    """λ_max(AᵀA / n) by power iteration, where A is `rows` and, with `bias`, a column of ones."""
    outputs = np.random.default_rng(0).uniform(0.5, 1.5, rows.shape[0]).astype(rows.dtype)
    value = 0.0
    for _ in range(POWER_ITERATIONS):
        outputs /= np.linalg.norm(outputs)
        outputs = rows @ (outputs @ rows) + bias * outputs.sum()
        previous, value = value, float(np.linalg.norm(outputs))
        if value - previous <= POWER_TOLERANCE * value:
            break
    return float(value / rows.shape[0])


def convex_sgd_rate(radius: float, gradient_bound: float, variance: float, steps: int) -> float:
    """η = R / sqrt(T (G² + σ²)). The mean of the iterates has gap ≤ R sqrt((G² + σ²) / T)."""
    return radius / math.sqrt(steps * (gradient_bound**2 + variance))


def strongly_convex_sgd_rate(smoothness: float, convexity: float, step: int) -> float:
    """η_t = min(1 / 2L, 2 / (μ (t + 1))), with t from 0. Without the cap, early steps overflow."""
    return min(1 / (2 * smoothness), 2 / (convexity * (step + 1)))


def nesterov(t: float) -> tuple[float, float]:
    """The momentum, and the next t, of the sequence that starts at t = 1."""
    following = (1 + math.sqrt(1 + 4 * t * t)) / 2
    return (t - 1) / following, following


def katyusha_constants(
    smoothness: float, convexity: float, steps: float, round_number: int
) -> tuple[float, float]:
    """τ₁ and α for a round of `steps` steps (Allen-Zhu 2017). τ₂ is always ½."""
    if convexity > 0:
        tau = min(math.sqrt(steps * convexity / (3 * smoothness)), 0.5)
    else:
        tau = 2 / (round_number + 4)
    return tau, 1 / (3 * tau * smoothness)
