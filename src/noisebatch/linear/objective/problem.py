"""Minimise Σ s_i loss(a_i W + b) + ψ(W), where the examples' fractions s_i add up to 1."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from noisebatch.linear.compiling import Floats
from noisebatch.linear.objective.losses import Loss
from noisebatch.linear.objective.penalty import Penalty, inner
from noisebatch.linear.objective.rows import Rows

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

    def at(self, weights: Floats) -> "Point":
        if not weights.any():
            return Point(self, weights, np.zeros((self.rows.examples, self.outputs)))
        return Point(self, weights, self.rows.times(weights))

    def pull_back(self, slopes: Floats) -> Floats:
        """Σ s_i a_i slope_i, in the shape of the weights."""
        sums = self.rows.transposed(self.fractions[:, None] * slopes)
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

    @cached_property
    def objective(self) -> float:
        problem = self.problem
        loss = inner(problem.fractions, problem.loss.values(self.margins))
        return loss + problem.penalty.value(self.weights[:-1])

    @cached_property
    def slopes(self) -> Floats:
        return self.problem.loss.slopes(self.margins)

    @cached_property
    def gradient(self) -> Floats:
        """Of the loss alone."""
        return self.problem.pull_back(self.slopes)

    @cached_property
    def curvatures(self) -> Floats:
        """The diagonal of each example's Hessian in its margins, times its fraction."""
        return self.problem.fractions[:, None] * self.problem.loss.curvatures(self.slopes)

    @cached_property
    def coupling(self) -> Floats | None:
        return self.problem.loss.coupling(self.slopes)

    def hessian_times(self, change: Floats) -> Floats:
        """Each example's Hessian, times its fraction, times a change of its margins."""
        if self.coupling is None:
            return self.curvatures * change
        hessian_product: Floats = change - np.einsum("ik,ik->i", self.coupling, change)[:, None]
        hessian_product *= self.coupling
        hessian_product *= self.problem.fractions[:, None]
        return hessian_product
