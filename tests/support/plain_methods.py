"""The optimizers as their papers write them, in NumPy. Each yields its iterates."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Problem:
    """Least squares or logistic regression, with a penalty."""

    A: np.ndarray
    y: np.ndarray
    l2: float = 0.0
    l1: float = 0.0
    logistic: bool = False

    @classmethod
    def random(cls, n=24, d=5, seed=0, logistic=False, **penalty):
        generator = np.random.default_rng(seed)
        A = generator.normal(size=(n, d)) / np.sqrt(d)
        y = A @ generator.normal(size=d) + generator.normal(size=n) / 2
        return cls(A, (y > 0) * 1.0 if logistic else y, logistic=logistic, **penalty)

    @property
    def n(self):
        return len(self.y)

    def gradient(self, x, rows=slice(None)):
        A, outputs = self.A[rows], self.A[rows] @ x
        predicted = 1 / (1 + np.exp(-outputs)) if self.logistic else outputs
        return A.T @ (predicted - self.y[rows]) / len(A)

    def value(self, x):
        z = self.A @ x
        losses = np.logaddexp(0, z) - self.y * z if self.logistic else (z - self.y) ** 2 / 2
        return losses.mean() + self.l2 / 2 * x @ x + self.l1 * np.abs(x).sum()

    def prox(self, x, step):
        return np.sign(x) * np.maximum(np.abs(x) - step * self.l1, 0) / (1 + step * self.l2)

    def optimum(self):
        step = self.n / np.linalg.norm(self.A, 2) ** 2
        *_, x = sgd(self, np.zeros(self.A.shape[1]), [slice(None)] * 5000, step)
        return x


def sgd(problem, x, batches, lr, momentum=0.0, weight_decay=0.0, rho=0.0):
    """With `rho`, this is SAM."""
    velocity = 0
    for rows in batches:
        g = problem.gradient(x, rows)
        g = problem.gradient(x + rho * g / np.linalg.norm(g), rows) if rho else g
        velocity = momentum * velocity + g + weight_decay * x
        x = problem.prox(x - lr * velocity, lr / (1 - momentum))
        yield x


def fista(problem, x, batches, lr, max_momentum=1.0):
    y, t = x, 1.0
    for rows in batches:
        previous, x = x, problem.prox(y - lr * problem.gradient(y, rows), lr)
        t, old = (1 + np.sqrt(1 + 4 * t**2)) / 2, t
        y = x + min((old - 1) / t, max_momentum) * (x - previous)
        yield x


def svrg(problem, x, rounds, lr, alpha=1.0):
    for batches in rounds:
        snapshot, full = x, problem.gradient(x)
        for rows in batches:
            g = problem.gradient(x, rows) - alpha * (problem.gradient(snapshot, rows) - full)
            x = problem.prox(x - lr * g, lr)
            yield x


def saga(problem, x, blocks, order, lr):
    """`order` holds the blocks of each step."""
    table = np.zeros((len(blocks), len(x)))
    for drawn in order:
        new = [
            problem.gradient(x, blocks[i]) * len(blocks[i]) * len(blocks) / problem.n for i in drawn
        ]
        g = np.mean(new - table[drawn], 0) + table.mean(0)
        table[drawn] = new
        x = problem.prox(x - lr * g, lr)
        yield x


def katyusha(problem, x, rounds, L):
    """Yields y and, at the end of each round, the next snapshot."""
    y = z = snapshot = x
    mu = problem.l2
    for s, batches in enumerate(rounds):
        m = len(batches)
        tau = min(np.sqrt(m * mu / (3 * L)), 0.5) if mu else 2 / (s + 4)
        alpha, full, ys = 1 / (3 * tau * L), problem.gradient(snapshot), []
        for rows in batches:
            x = tau * z + snapshot / 2 + (0.5 - tau) * y
            g = full + problem.gradient(x, rows) - problem.gradient(snapshot, rows)
            z = problem.prox(z - alpha * g, alpha)
            y = problem.prox(x - g / (3 * L), 1 / (3 * L))
            ys.append(y)
            yield y
        snapshot = np.average(ys, 0, weights=(1 + alpha * mu) ** np.arange(m))
        yield snapshot
