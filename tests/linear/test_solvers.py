"""Every solver reaches the optimum, and its gap is a true bound, on the inputs that trip others."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, sparse
from sklearn.datasets import load_digits
from support.linear_problems import (
    KINDS,
    dataset,
    estimator,
    plain_minimum,
    plain_objective,
    weights_of,
)

import noisebatch
from noisebatch.linear import ElasticNet, LogisticRegression
from noisebatch.linear.newton import l1_step, smooth_step

# After a command has frozen the collector, Hypothesis cannot see who holds its own generator.
pytestmark = pytest.mark.filterwarnings("error", "ignore:It looks like `register_random`")
EXACT_SOLVERS = ["newton", "saga", "svrg", "katyusha", "gd", "fista"]


@cache
def minimum(kind, l1_ratio, intercept):
    return plain_minimum(kind, *dataset(kind), l1_ratio, intercept)


@pytest.mark.parametrize("solver", EXACT_SOLVERS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("l1_ratio", "intercept"), [(0, True), (0, False), (0.5, False), (1, True)]
)
def test_dense_and_sparse_input_reach_the_same_optimum(solver, kind, l1_ratio, intercept):
    rows, y = dataset(kind)
    best, fits = minimum(kind, l1_ratio, intercept), []
    for layout in (np.array, sparse.csr_array):
        model = estimator(kind, l1_ratio, solver=solver, fit_intercept=intercept)
        fits.append(weights_of(model.fit(layout(rows), y)))
        assert plain_objective(kind, rows, y, model) == pytest.approx(best, abs=1e-9)
        assert model.history_[-1].objective == pytest.approx(best, abs=1e-9)
        assert all(record.objective - record.gap <= best + 1e-13 for record in model.history_)
    np.testing.assert_allclose(*fits, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", [np.array, sparse.csr_array])
def test_sgd_reaches_a_modest_gap(kind, layout):
    rows, y = dataset(kind)
    model = estimator(kind, solver="sgd", tol=1e-3).fit(layout(rows), y)
    assert 0 < plain_objective(kind, rows, y, model) - minimum(kind, 0, True) <= model.dual_gap_


@given(
    kind=st.sampled_from(KINDS),
    solver=st.sampled_from(["auto", "saga"]),
    shape=st.tuples(st.integers(12, 60), st.integers(1, 80)),
    l1_ratio=st.sampled_from([0, 0.1, 1]),
    strength=st.sampled_from([0.003, 0.1, 10]),
    seed=st.integers(0, 1000),
)
def test_the_gap_bounds_the_distance_to_the_optimum(kind, solver, shape, l1_ratio, strength, seed):
    rows, y = dataset(kind, *shape, seed)
    y[:3] = [0, 1, 2 if kind == "softmax" else 0]
    model = estimator(kind, l1_ratio, len(y), strength, solver=solver, tol=1e-8)
    model.fit(sparse.csr_array(rows) if seed % 2 else rows, y)
    best = plain_minimum(kind, rows, y, l1_ratio, strength=strength)
    assert plain_objective(kind, rows, y, model, strength) - best <= model.dual_gap_ + 1e-13


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", [np.array, sparse.csr_array])
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_the_paths_for_wide_data_reach_the_optimum(kind, layout, l1_ratio, monkeypatch):
    """Conjugate gradients and sweeps over columns, with no Hessian held."""
    for module in (smooth_step, l1_step):
        monkeypatch.setattr(module, "MAX_SIZE", 0)
    monkeypatch.setattr(smooth_step, "CALL_COST", 0)
    rows, y = dataset(kind)
    model = estimator(kind, l1_ratio, solver="newton").fit(layout(rows), y)
    best = minimum(kind, l1_ratio, True)
    assert plain_objective(kind, rows, y, model) == pytest.approx(best, abs=1e-9)


@pytest.mark.parametrize("options", [{"alpha": 0}, {"alpha": 1e-6}, {"l1_ratio": 1}], ids=str)
def test_saturated_probabilities_and_rare_features_do_not_stall_newton(options):
    pixels, labels = load_digits(return_X_y=True)
    model = LogisticRegression(max_iter=40, **options).fit(pixels, labels)
    assert model.dual_gap_ <= 1e-6
    assert model.score(pixels, labels) == 1


@pytest.mark.parametrize("solver", EXACT_SOLVERS)
@pytest.mark.parametrize("kind", KINDS)
def test_uneven_integer_weights_equal_repeated_rows(solver, kind):
    rows, y = dataset(kind)
    counts = np.random.default_rng(0).integers(0, 3, len(y))
    counts[10] = 2000
    repeated = rows.repeat(counts, axis=0), y.repeat(counts)
    weighted = estimator(kind, total=counts.sum(), solver=solver).fit(rows, y, counts)
    expected = estimator(kind, total=counts.sum()).fit(*repeated)
    np.testing.assert_allclose(weights_of(weighted), weights_of(expected), atol=1e-4)


@pytest.mark.parametrize("solver", ["newton", "saga", "svrg", "katyusha", "fista"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("layout", "l1_ratio"), [(np.array, 0), (sparse.csr_array, 0.5)])
def test_features_whose_scales_differ_by_1e5_reach_the_optimum(solver, kind, layout, l1_ratio):
    rows, y = dataset(kind)
    rows *= np.geomspace(1e-2, 1e3, rows.shape[1])
    model = estimator(kind, l1_ratio, solver=solver, tol=1e-9).fit(layout(rows), y)
    best = plain_minimum(kind, rows, y, l1_ratio)
    assert plain_objective(kind, rows, y, model) == pytest.approx(best, abs=1e-8)


@pytest.mark.parametrize("solver", ["saga", "svrg", "katyusha"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_strong_penalty_beside_an_intercept_takes_few_passes(solver, kind):
    model = estimator(kind, strength=1, solver=solver).fit(*dataset(kind))
    assert len(model.history_) < 60


@pytest.mark.parametrize("solver", ["newton", "saga"])
@pytest.mark.parametrize("kind", KINDS)
def test_features_far_from_zero_only_move_the_intercept(solver, kind):
    rows, y = dataset(kind)
    near, far = (estimator(kind, solver=solver).fit(rows + shift, y) for shift in (0, 1e8))
    np.testing.assert_allclose(far.coef_, near.coef_, atol=1e-4)
    np.testing.assert_allclose(far.predict(rows + 1e8), near.predict(rows), atol=1e-3)


@pytest.mark.parametrize("solver", EXACT_SOLVERS)
@pytest.mark.parametrize("layout", [np.array, sparse.csr_array])
def test_l1_leaves_zero_as_soon_as_the_penalty_allows(solver, layout):
    rows, y = dataset("logistic")
    pulls = abs(rows.T @ (y - y.mean())) / len(y)
    for factor, expected in [(1.01, []), (0.99, [pulls.argmax()])]:
        model = estimator("logistic", 1, strength=factor * pulls.max(), solver=solver)
        assert list(np.flatnonzero(model.fit(layout(rows), y).coef_)) == expected


@pytest.mark.parametrize("solver", EXACT_SOLVERS)
@pytest.mark.parametrize("layout", [np.array, sparse.csr_array])
def test_a_sign_constraint_gives_non_negative_least_squares(solver, layout):
    rows, y = dataset("squares")
    model = ElasticNet(0, positive=True, fit_intercept=False, solver=solver, tol=1e-8)
    np.testing.assert_allclose(
        model.fit(layout(rows), y).coef_, optimize.nnls(rows, y)[0], atol=1e-6
    )


@pytest.mark.parametrize("solver", ["newton", "saga"])
@pytest.mark.parametrize("layout", [np.array, sparse.csr_array])
def test_float32_stays_float32(solver, layout):
    rows, y = dataset("logistic")
    matrix = layout(rows.astype(np.float32))
    model = estimator("logistic", solver=solver).fit(matrix, y)
    assert model.coef_.dtype == model.intercept_.dtype == np.float32
    assert model.predict_proba(matrix).dtype == np.float32
    assert plain_objective("logistic", rows, y, model) < minimum("logistic", 0, True) + 1e-9
    assert ElasticNet(0.01, solver=solver).fit(matrix, y).predict(matrix).dtype == np.float32


@pytest.mark.parametrize("solver", ["newton", "saga", "katyusha"])
def test_unsorted_repeated_and_64_bit_indices_work_and_are_left_alone(solver):
    rows, y = dataset("logistic")
    tidy = sparse.csr_array(rows)
    random, owners = np.random.default_rng(0), tidy.tocoo().row.repeat(2)
    order = np.lexsort((random.random(len(owners)), owners))
    parts = (tidy.data.repeat(2)[order] / 2, tidy.indices.repeat(2)[order], 2 * tidy.indptr)
    untidy = sparse.csr_array(parts, tidy.shape)
    untidy.indices, untidy.indptr = parts[1].astype(np.int64), parts[2].astype(np.int64)
    fits = [estimator("logistic", solver=solver).fit(matrix, y) for matrix in (tidy, untidy)]
    np.testing.assert_array_equal(*map(weights_of, fits))
    np.testing.assert_array_equal(untidy.indices, parts[1])


@pytest.mark.parametrize("solver", [*EXACT_SOLVERS, "sgd"])
@pytest.mark.parametrize("layout", [np.array, sparse.csr_array])
def test_degenerate_problems_have_their_plain_answers(solver, layout):
    nothing = layout(np.zeros((4, 3)))
    model = LogisticRegression(solver=solver).fit(nothing, [0, 1, 1, 1])
    np.testing.assert_allclose(model.predict_proba(nothing)[:, 1], 0.75)
    model = ElasticNet(solver=solver, fit_intercept=False).fit(nothing, [1, 2, 3, 4])
    assert not weights_of(model).any()
    for rows in (np.eye(3), np.ones((1, 3))):
        model = ElasticNet(solver=solver).fit(layout(rows), [0.1] * len(rows))
        assert weights_of(model).ravel().tolist() == [0, 0, 0, 0.1]


def test_only_the_first_fit_says_that_it_compiles(tmp_path):
    script = "from noisebatch.linear import ElasticNet; ElasticNet(0.1).fit([[0], [1]], [0, 1])"
    settings = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    first, second = (
        subprocess.run(
            [sys.executable, "-c", script], env=settings, capture_output=True, check=True
        )
        for _ in range(2)
    )
    assert first.stderr.count(b"compiling") == 1
    assert not second.stderr


def test_ctrl_c_ends_a_fit_and_torch_is_never_imported():
    script = f"""
import signal, sys, threading
sys.path.insert(0, {str(Path(noisebatch.__file__).parents[1])!r})
import numpy as np
from noisebatch.linear import ElasticNet
signal.signal(signal.SIGINT, signal.default_int_handler)
rows = np.random.default_rng(0).normal(size=(20000, 20))
def arm(record):
    if record.iteration == 1:
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
try:
    ElasticNet(0.01, solver="sgd", tol=0, max_iter=10**9).fit(rows, rows[:, 0] ** 3, callback=arm)
except KeyboardInterrupt:
    print("interrupted", "torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=300)
    assert done.stdout.split() == [b"interrupted", b"False"], done.stderr.decode()
