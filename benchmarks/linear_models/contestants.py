"""Each library's ways to fit a problem. A contestant takes a tolerance and gives a fit to call.

Peers get their data in the layout that they work in, and every setting that could make them faster
is a contestant of its own.
"""

from functools import partial

import numpy as np
import skglm
from cyanure import estimators
from sklearn import linear_model
from threadpoolctl import threadpool_info

from noisebatch import linear

ENDLESS = 1_000_000  # iterations: only the time cap ends a fit early
MAX_SQUARE = 8000  # unknowns, for the solvers that hold their Hessian


def _settings(problem, tol):
    """In scikit-learn's terms."""
    strength = problem.l1 + problem.l2
    alpha = strength * len(problem.y) if problem.classes else strength
    shared = {"fit_intercept": problem.intercept, "max_iter": ENDLESS, "random_state": 0}
    return shared | {"alpha": alpha, "l1_ratio": problem.l1 / strength, "tol": tol}


def _drop_in(module, problem, tol, by_column=False, **options):
    kind = module.LogisticRegression if problem.classes else module.ElasticNet
    model = kind(**_settings(problem, tol), **options)
    return partial(model.fit, problem.by_column if by_column else problem.rows, problem.y)


def _ridge(problem, tol, solver):
    model = linear_model.Ridge(problem.l2 * len(problem.y), solver=solver, tol=tol)
    model.set_params(fit_intercept=problem.intercept, max_iter=ENDLESS, random_state=0)
    return partial(model.fit, problem.rows, problem.y)


def _cyanure(problem, tol, **options):
    kind = partial(estimators.Classifier, "logistic") if problem.classes else estimators.Regression
    penalty = {"penalty": "l1" if problem.l1 else "l2", "lambda_1": problem.l1 or problem.l2}
    if problem.l1 and problem.l2:
        penalty |= {"penalty": "elasticnet", "lambda_2": problem.l2}
    threads = min(pool["num_threads"] for pool in threadpool_info())
    # It allocates a log as long as `max_iter`.
    options |= {"tol": tol, "max_iter": 5000, "verbose": False, "n_threads": threads}
    model = kind(**penalty, **options, fit_intercept=problem.intercept)
    return partial(model.fit, problem.rows, problem.y)


def _skglm(problem, tol):
    kind = skglm.SparseLogisticRegression if problem.classes else skglm.ElasticNet
    strength = problem.l1 + problem.l2
    model = kind(strength, problem.l1 / strength, tol=tol, max_iter=1000)
    return partial(
        model.set_params(fit_intercept=problem.intercept).fit, problem.by_column, problem.y
    )


def weights_of(model):
    """The coefficients, with a row for each output, and the intercepts."""
    flipped = type(model).__module__.startswith("cyanure")
    intercepts = model.intercept_ if model.fit_intercept else 0.0
    return np.asarray(model.coef_).T if flipped else model.coef_, intercepts


def ours(problem, solver="auto"):
    return partial(_drop_in, linear, problem, solver=solver)


def peers(problem):
    """Those that can solve the problem, by name."""
    theirs = partial(_drop_in, linear_model, problem)
    smooth, classes = not problem.l1, problem.classes
    examples, features = problem.rows.shape
    able = {
        f"Cyanure {solver}": partial(
            _cyanure, problem, solver=solver, duality_gap_interval=interval
        )
        for solver, interval in [("auto", 5), ("miso", 2), ("qning-miso", 2)]
    }
    if classes in (None, 2):
        able["skglm"] = partial(_skglm, problem)
    if classes is None:
        for selection in ("cyclic", "random"):
            descent = partial(theirs, by_column=True, selection=selection)
            able[f"{selection} descent"] = descent
            if isinstance(problem.rows, np.ndarray) and features <= MAX_SQUARE:
                able[f"{selection} descent, Gram"] = partial(descent, precompute=True)
        direct = ["cholesky"] * (min(examples, features) <= MAX_SQUARE)
        for solver in [*direct, "sparse_cg", "lsqr", "sag"] * smooth:
            able[f"Ridge {solver}"] = partial(_ridge, problem, solver=solver)
        return able
    square = features * (classes if classes > 2 else 1) <= MAX_SQUARE
    smooth_only = [*["newton-cholesky"] * square, "lbfgs", "newton-cg", "sag"]
    for solver in ["newton-cd", *["newton-cd-gram"] * square, "saga", *smooth_only * smooth]:
        able[solver] = partial(theirs, solver=solver, by_column=solver == "newton-cd")
    if classes == 2 and not (problem.l1 and problem.l2):
        # liblinear penalises the intercept, and the less so the larger its scaling.
        for scaling in (1, 10, 100, 1000) if problem.intercept else (1,):
            for dual in (False, True) if smooth else (False,):
                name = "liblinear" + " dual" * dual + f", scaling {scaling}" * (scaling > 1)
                able[name] = partial(
                    theirs, solver="liblinear", dual=dual, intercept_scaling=scaling
                )
    return able
