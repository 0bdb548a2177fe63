"""The problems on which linear solvers are timed, in two halves that share no row of data.

Tune on `tuning` only. `set_aside` is run to report, and for nothing else.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from data_sets import gaussian, one_hot, scattered, words
from scipy import sparse, special
from sklearn import datasets
from sklearn.preprocessing import normalize, scale


@dataclass
class Problem:
    rows: Any
    y: np.ndarray
    l2: float
    l1: float
    intercept: bool

    @cached_property
    def classes(self):
        return int(self.y.max()) + 1 if self.y.dtype.kind == "i" else None

    @cached_property
    def by_column(self):
        rows = self.rows
        return sparse.csc_matrix(rows) if sparse.issparse(rows) else np.asfortranarray(rows)

    @property
    def unit(self):
        """Gaps are measured in this: 1, or the targets' variance."""
        return 1.0 if self.classes else float(np.var(self.y))

    def objective(self, coefficients, intercepts):
        """`coefficients` has a row for each output."""
        weights = np.atleast_2d(coefficients).T
        margins = self.rows @ weights + np.ravel(intercepts)
        if self.classes is None:
            losses = (margins[:, 0] - self.y) ** 2 / 2
        elif self.classes == 2:
            losses = np.logaddexp(0, margins[:, 0] * (1 - 2 * self.y))
        else:
            losses = -special.log_softmax(margins, axis=1)[np.arange(len(self.y)), self.y]
        return losses.mean() + self.l2 / 2 * (weights**2).sum() + self.l1 * abs(weights).sum()


def l2(data, C, form=None, intercept=True):
    """l2 = 1/(nC)."""
    rows, y = data
    return Problem(form(rows) if form else rows, y, 1 / (C * len(y)), 0.0, intercept)


def l1(data, share, form=None, intercept=True, l1_ratio=1.0):
    """l1 is this share of the value at which every weight is zero."""
    problem = l2(data, np.inf, form, intercept)
    targets = np.eye(problem.classes)[problem.y] if problem.classes else problem.y
    at_zero = targets.mean(axis=0) if intercept else 1 / (problem.classes or np.inf)
    problem.l1 = share * abs(problem.rows.T @ (targets - at_zero)).max() / len(targets)
    problem.l2 = problem.l1 * (1 - l1_ratio) / l1_ratio
    return problem


def bundled(name):
    return getattr(datasets, f"load_{name}")(return_X_y=True)


def as_numbers(data):
    return data[0], data[1].astype(float)


def dense(rows):
    return rows.toarray()


def tuning(files):
    groups = range(10)
    return {
        "iris": lambda: l2(bundled("iris"), 10),
        "breast cancer": lambda: l2(bundled("breast_cancer"), 1, scale),
        "abalone": lambda: l1(files.svmlight("abalone_scale.bz2", "regression"), 0.01, dense),
        "a9a, unit rows": lambda: l2(files.svmlight("a9a.bz2"), 1, normalize, False),
        "a9a, L1": lambda: l1(files.svmlight("a9a.bz2"), 0.01),
        "news 1-10, two topics": lambda: l2(files.news(groups, 2), 10, intercept=False),
        "news 1-10": lambda: l2(files.news(groups, 10), 1),
        "news 1-10, L1": lambda: l1(files.news(groups, 2), 0.02, intercept=False),
        "Fashion-MNIST": lambda: l2(files.fashion(range(10), 10_000), 1, normalize, False),
        "Fashion-MNIST, shirts": lambda: l2(files.fashion([0, 6]), 0.1),
        "scattered, small": lambda: l2(scattered(5000, 2000, 20, 2), 1, intercept=False),
        "scattered, elastic net": lambda: l1(
            scattered(20_000, 50_000, 30, None, 0.02), 0.05, l1_ratio=0.5
        ),
        "words, wide": lambda: l2(words(30_000, 10**6, 60, 2), 100),
        "gaussian, tall": lambda: l2(gaussian(10**6, 10, 2, 0.3), 1),
        "gaussian, wide lasso": lambda: l1(gaussian(500, 5000, None, 0.6, useful=0.01), 0.05),
        "gaussian, uneven ridge": lambda: l2(gaussian(20_000, 200, None, 0.9, 100), 1),
        "breast cancer, L1": lambda: l1(bundled("breast_cancer"), 0.02, scale),
        "a9a, raw": lambda: l2(files.svmlight("a9a.bz2"), 1),
        "Fashion-MNIST, lasso": lambda: l1(as_numbers(files.fashion([2, 4], 20_000)), 0.02),
        "news 1-10, lasso": lambda: l1(as_numbers(files.news(groups, 2)), 0.02),
        "one-hot": lambda: l2(one_hot(400_000, 10, 300, 2), 1),
        "gaussian, lasso": lambda: l1(gaussian(3000, 600, None, 0.5, 3, 0.2), 0.02),
    }  # fmt: skip


def set_aside(files):
    groups = range(10, 20)
    return {
        "wine": lambda: l2(bundled("wine"), 1, scale),
        "heart, L1": lambda: l1(files.svmlight("heart_scale"), 0.05, dense, False),
        "diabetes": lambda: l1(bundled("diabetes"), 0.01, l1_ratio=0.9),
        "digits": lambda: l2(bundled("digits"), 0.01),
        "w8a, unit rows": lambda: l2(files.svmlight("w8a.bz2"), 10, normalize, False),
        "w8a, L1": lambda: l1(files.svmlight("w8a.bz2"), 0.01),
        "news 11-20, two topics": lambda: l2(files.news(groups, 2), 1),
        "news 11-20": lambda: l2(files.news(groups, 10), 10, intercept=False),
        "news 11-20, elastic net": lambda: l1(files.news(groups, 2), 0.01, l1_ratio=0.8),
        "CIFAR-10": lambda: l2(files.cifar(12), 1, normalize),
        "scattered, wide": lambda: l2(scattered(3000, 10_000, 40, 2), 3, intercept=False),
        "words, lasso": lambda: l1(words(10_000, 100_000, 80, None, 0.05), 0.02),
        "words, a million": lambda: l2(words(50_000, 10**6, 40, 2), 30, intercept=False),
        "one-hot, tall": lambda: l2(one_hot(10**6, 8, 500, 2), 1),
        "gaussian, elastic net": lambda: l1(
            gaussian(2000, 1000, None, 0.8, 10, 0.05), 0.01, l1_ratio=0.5
        ),
        "gaussian, five classes": lambda: l2(gaussian(50_000, 60, 5, 0.7, 30), 100),
        "gaussian, small": lambda: l2(gaussian(800, 40, 2, 0.5, 3), 1),
        "Fashion-MNIST test, shoes": lambda: l1(files.fashion([7, 9], split="t10k"), 0.02),
        "news 17-20": lambda: l2(files.news(range(16, 20), 4), 3),
        "one-hot, elastic net": lambda: l1(one_hot(100_000, 12, 100, None), 0.01, l1_ratio=0.7),
        "words, L1": lambda: l1(words(20_000, 30_000, 50, 2, 0.1), 0.03, intercept=False),
        "scattered, tall": lambda: l2(scattered(200_000, 5000, 15, 2), 10),
    }  # fmt: skip


HALVES = {"tuning": tuning, "set_aside": set_aside}
