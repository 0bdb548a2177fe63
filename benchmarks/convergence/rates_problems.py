"""The seeded problems on which the rates are drawn, and the form in which a result is given."""

from dataclasses import dataclass, field
from itertools import repeat

import numpy as np
import torch
from scipy import optimize, special

from noisebatch.linear import textbook
from noisebatch.linear.objective.losses import Logistic, Squares
from noisebatch.theory.step_sizes import linear_smoothness


@dataclass
class Series:
    """`style` is `line`, `dots` or `cloud` for a run, and `theory` for what it is held against."""

    label: str
    x: np.ndarray
    y: np.ndarray
    style: str = "line"
    colour: int = 0


@dataclass
class Panel:
    title: str
    x_label: str
    y_label: str
    series: list[Series]
    settings: dict = field(default_factory=lambda: {"xscale": "log", "yscale": "log"})


class Problem:
    """A finite sum on rows of unit length, whose features shrink from 1 to `smallest`.

    The small features leave directions in which only the penalty curves it, so that κ is L / l2.
    """

    def __init__(self, loss, examples, features, smallest, l2):
        self.random = random = np.random.default_rng(0)
        rows = random.normal(size=(examples, features)) * np.geomspace(1, smallest, features)
        self.rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        self.examples, self.loss, self.l2 = examples, loss, l2
        margins = self.rows @ np.ones(features)
        if loss == "logistic":
            self.y = (random.random(examples) < special.expit(margins)).astype(float)
        else:
            self.y = margins + 0.3 * random.normal(size=examples)
        self.constants = linear_smoothness(self.rows, loss, l2, bias=False)
        self.best = optimize.root(self._gradient, np.zeros(features), tol=1e-14).x
        self.radius = np.linalg.norm(self.best)
        self.minimum = self.at(self.best).objective

    def _gradient(self, x):
        return self.gradients(x).mean(axis=0)

    def gradients(self, x):
        """One for each example."""
        margins = self.rows @ x
        predictions = special.expit(margins) if self.loss == "logistic" else margins
        return (predictions - self.y)[:, None] * self.rows + self.l2 * x

    def variance(self, x):
        return self.gradients(x).var(axis=0).sum()

    def origin(self):
        """A start whose count of evaluations is zero."""
        loss = Logistic if self.loss == "logistic" else Squares
        return textbook.origin(self.rows, loss(self.y), self.l2)

    def at(self, x):
        return self.origin().problem.at(np.append(x, 0.0)[:, None])

    def gap(self, point):
        return point.objective - self.minimum

    def draws(self, count):
        return self.random.integers(self.examples, size=int(count))

    def orders(self, length):
        return map(self.draws, repeat(length))

    def torch_loss(self, margins, targets):
        if self.loss == "logistic":
            return torch.nn.functional.binary_cross_entropy_with_logits(margins, targets)
        return ((margins - targets) ** 2).mean() / 2

    def closure(self, x, chosen=slice(None)):
        """For `noisebatch.optim`: the mean loss of these examples, at the tensor x."""

        def backpropagate():
            x.grad = None
            rows, y = torch.tensor(self.rows[chosen]), torch.tensor(self.y[chosen])
            loss = self.torch_loss(rows @ x, y)
            loss.backward()
            return loss

        return backpropagate
