"""Minimise Σ s_i loss(a_i W + b) + ψ(W), where the examples' fractions s_i add up to 1."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from noisebatch.linear.compiling import Floats, Integers, kernel
from noisebatch.linear.objective.losses import Evaluation, Loss
from noisebatch.linear.objective.penalty import Penalty
from noisebatch.linear.objective.rows import Rows, rows_of

MARGIN_REACH = 10


@dataclass
class Problem:
    """`evaluations` counts single-example gradients, and Hessian products as the same."""

    rows: Rows
    loss: Loss
    penalty: Penalty
    fractions: Floats
    intercept: bool
    evaluations: int = 0

    @property
    def outputs(self) -> int:
        return self.loss.classes or 1

    def count(self, evaluations: int) -> None:
        self.evaluations += evaluations

    def zeros(self) -> Floats:
        """Weights: a row for each feature, then the intercept, which stays 0 if not fitted."""
        return np.zeros((self.rows.features + 1, self.outputs))

    def at(self, weights: Floats) -> Point:
        if not weights.any():
            return Point(self, weights, np.zeros((self.rows.examples, self.outputs)))
        return Point(self, weights, self.rows.times(weights))

    def among(self, examples: Integers, penalty: Penalty) -> Problem:
        """The same loss on these examples alone."""
        fractions, rows = self.fractions[examples], rows_of(self.rows.matrix[examples])
        fractions /= fractions.sum()
        return Problem(rows, self.loss.among(examples), penalty, fractions, self.intercept)

    def pull_back(self, pulls: Floats) -> Floats:
        """Σ a_i pull_i, in the shape of the weights."""
        sums = self.rows.transposed(pulls)
        if not self.intercept:
            sums[-1] = 0
        return sums

    @cached_property
    def mean_squares(self) -> Floats:
        """Σ s_i a_ij² for each feature, then 1 for the intercept."""
        return self.rows.transposed(self.fractions[:, None], power=2)[:, 0]

    @cached_property
    def typical_squares(self) -> Floats:
        """The same mean over the non-zero entries only: a rare feature is not a small one."""
        present = self.rows.transposed(self.fractions[:, None], power=0)[:, 0]
        return self.mean_squares / np.where(present > 0, present, 1)

    @cached_property
    def damping_per_pull(self) -> Floats:
        """Saturated probabilities leave a weight with no curvature, and its Newton step unbounded.

        This times the size of its gradient, added to its curvature, keeps the step from moving
        margins much beyond `MARGIN_REACH`. It vanishes at the optimum.
        """
        return np.sqrt(self.typical_squares) / MARGIN_REACH


class Point:
    """Weights, and what follows from them. Each quantity is worked out once, when first used."""

    def __init__(self, problem: Problem, weights: Floats, margins: Floats) -> None:
        self.problem, self.weights, self.margins = problem, weights, margins
        self.penalty = problem.penalty.value(weights[:-1])

    @cached_property
    def loss(self) -> Evaluation:
        return self.problem.loss.evaluate(self.margins, self.problem.fractions)

    @property
    def objective(self) -> float:
        return self.loss.value + self.penalty

    @cached_property
    def slopes(self) -> Floats:
        return self.loss.pulls / self.problem.fractions[:, None]

    @cached_property
    def gradient(self) -> Floats:
        """Of the loss alone."""
        return self.problem.pull_back(self.loss.pulls)

    def hessian_times(self, change: Floats) -> Floats:
        """Each example's Hessian, times its fraction, times a change of its margins. In place."""
        if self.loss.coupling is None:
            change *= self.loss.curvatures
        else:
            _softmax_hessian_times(self.loss.coupling, self.problem.fractions, change)
        return change


@kernel
def _softmax_hessian_times(p: Floats, fractions: Floats, change: Floats) -> None:
    for i in range(len(p)):
        mean = 0.0
        for k in range(p.shape[1]):
            mean += p[i, k] * change[i, k]
        for k in range(p.shape[1]):
            change[i, k] = fractions[i] * p[i, k] * (change[i, k] - mean)
