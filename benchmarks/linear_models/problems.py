"""The problems on which linear solvers are timed, and each library's way to fit them.

None has an intercept, because liblinear would penalise it and so solve another problem.
"""

import gzip
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse, special
from sklearn import linear_model
from sklearn.preprocessing import normalize

from noisebatch import linear
from noisebatch.formats.svmlight import read_svmlight

DATA_SETS = ("a9a", "w8a", "news20", "fashion_mnist", "abalone_scale")
ENDLESS = 1_000_000  # iterations: only the time cap ends a fit early
L1_SHARE = 0.01  # of the smallest l1 at which all weights are zero


@dataclass
class Problem:
    name: str
    rows: Any
    y: np.ndarray
    l2: float = 0.0
    l1: float = 0.0

    @cached_property
    def classes(self):
        return int(self.y.max()) + 1 if self.y.dtype.kind == "i" else None

    @cached_property
    def by_column(self):
        rows = self.rows
        return sparse.csc_matrix(rows) if sparse.issparse(rows) else np.asfortranarray(rows)

    def objective(self, coefficients):
        """`coefficients` has a row for each output."""
        weights = np.atleast_2d(coefficients).T
        margins = self.rows @ weights
        if self.classes is None:
            losses = (margins[:, 0] - self.y) ** 2 / 2
        elif self.classes == 2:
            losses = np.logaddexp(0, margins[:, 0] * (1 - 2 * self.y))
        else:
            losses = -special.log_softmax(margins, axis=1)[np.arange(len(self.y)), self.y]
        return losses.mean() + self.l2 / 2 * (weights**2).sum() + self.l1 * abs(weights).sum()

    @property
    def settings(self):
        """In scikit-learn's terms."""
        strength = self.l1 + self.l2
        size = {"C": 1 / (strength * len(self.y))} if self.classes else {"alpha": strength}
        return size | {"l1_ratio": self.l1 / strength, "fit_intercept": False, "max_iter": ENDLESS}


def load(name, folder, fashion):
    """Word counts and pixels are scaled to rows of unit length, as is usual for these solvers."""
    if name == "fashion_mnist":
        pixels, labels = (
            np.frombuffer(gzip.decompress(Path(fashion, file).read_bytes()), np.uint8, offset=skip)
            for file, skip in [
                ("train-images-idx3-ubyte.gz", 16),
                ("train-labels-idx1-ubyte.gz", 8),
            ]
        )
        return normalize(pixels.reshape(len(labels), -1).astype(float)), labels.astype(int)
    task = "regression" if name == "abalone_scale" else "classification"
    data = read_svmlight([Path(folder, f"{name}.bz2")], task)
    rows = sparse.csr_matrix(data.rows[0])
    rows.indices, rows.indptr = rows.indices.astype(np.int32), rows.indptr.astype(np.int32)
    rows = rows.toarray() if task == "regression" else normalize(rows) if name == "news20" else rows
    return rows, data.targets[0]


def problems(name, rows, y):
    examples, classes = len(y), Problem(name, rows, y).classes
    pulls = np.eye(classes)[y] - 1 / classes if classes else y
    return [
        Problem(f"{name}, l2 = 1/n", rows, y, l2=1 / examples),
        Problem(f"{name}, l2 = 0.01/n", rows, y, l2=0.01 / examples),
        Problem(f"{name}, L1", rows, y, l1=L1_SHARE * abs(rows.T @ pulls).max() / examples),
    ]


def ours(solver, problem, gap):
    if problem.classes:
        model = linear.LogisticRegression(tol=gap)
    else:
        model = linear.ElasticNet(tol=gap / np.mean(problem.y**2))
    model.set_params(solver=solver, random_state=0, **problem.settings)
    return partial(_coefficients, model, problem.rows, problem.y)


def _coefficients(model, rows, y):
    return model.fit(rows, y).coef_


def _scikit_learn(solver, problem, tol):
    if problem.classes:
        model = linear_model.LogisticRegression(**problem.settings)
    else:
        alpha = problem.l2 * len(problem.y)
        model = linear_model.Ridge(alpha, fit_intercept=False, max_iter=ENDLESS)
    model.set_params(solver=solver, tol=tol, random_state=0)
    return partial(_coefficients, model, problem.rows, problem.y)


def _coordinate_descent(problem, tol):
    model = linear_model.ElasticNet(tol=tol, precompute=True, **problem.settings)
    return partial(_coefficients, model, problem.by_column, problem.y)


def _cyanure(problem, tol):
    from cyanure import estimators

    kind = partial(estimators.Classifier, "logistic") if problem.classes else estimators.Regression
    penalty = {"penalty": "l1" if problem.l1 else "l2", "lambda_1": problem.l1 or problem.l2}
    # It allocates a log as long as `max_iter`.
    model = kind(**penalty, fit_intercept=False, tol=tol, max_iter=5000, verbose=False)
    return lambda: model.fit(problem.rows, problem.y).coef_.T


def _skglm(problem, tol):
    import skglm

    kind = skglm.SparseLogisticRegression if problem.classes else skglm.ElasticNet
    share = problem.settings["l1_ratio"]
    model = kind(problem.l1 + problem.l2, share, tol=tol, max_iter=1000, fit_intercept=False)
    return partial(_coefficients, model, problem.by_column, problem.y)


def peers(problem):
    """Those that can solve the problem. Each takes it and a tolerance, and gives a fit to call."""
    smooth, classes = not problem.l1, problem.classes
    unknowns = problem.rows.shape[1] * (1 if classes in (None, 2) else classes)
    cholesky = "newton-cholesky" if classes else "cholesky"
    able = {
        "sklearn saga": (classes or smooth, partial(_scikit_learn, "saga")),
        "lbfgs": (classes and smooth, partial(_scikit_learn, "lbfgs")),
        "liblinear": (classes == 2, partial(_scikit_learn, "liblinear")),
        "Cholesky": (smooth and unknowns < 20_000, partial(_scikit_learn, cholesky)),
        "coordinate descent": (classes is None, _coordinate_descent),
        "Cyanure": (True, _cyanure),
        "skglm": (classes in (None, 2), _skglm),
    }
    return {name: prepare for name, (can, prepare) in able.items() if can}
