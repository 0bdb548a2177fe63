"""What `auto` does before Newton's steps, and what it leaves out of a wide matrix."""

import tracemalloc

import numpy as np
import pytest
from scipy import optimize, sparse
from sklearn.exceptions import ConvergenceWarning
from support.linear_problems import (
    KINDS,
    dataset,
    estimator,
    plain_minimum,
    plain_objective,
    weights_of,
)

from noisebatch.linear import automatic
from noisebatch.linear.objective.problem import Problem

pytestmark = pytest.mark.filterwarnings("error")
LAYOUTS = [np.array, sparse.csr_array]


@pytest.fixture
def by_dual_ascent(monkeypatch):
    monkeypatch.setattr(automatic, "_dual_pays", lambda problem: True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("strength", [0.03, 1000])
def test_dual_ascent_alone_reaches_the_optimum(
    kind, layout, intercept, strength, by_dual_ascent, monkeypatch
):
    monkeypatch.setattr(automatic, "newton", lambda point: pytest.fail("it gave up"))
    rows, y = dataset(kind)
    counts = np.random.default_rng(0).integers(0, 3, len(y))
    repeated = rows.repeat(counts, axis=0), y.repeat(counts)
    model = estimator(kind, 0, counts.sum(), strength, fit_intercept=intercept, tol=1e-5)
    model.fit(layout(rows), y, counts)
    best = plain_minimum(kind, *repeated, 0, intercept, strength)
    excess = plain_objective(kind, *repeated, model, strength) - best
    assert excess <= min(model.dual_gap_, 1e-9) + 1e-13


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("scale", "tol"), [(1000, 1e-9), (1, 1e-14)])
def test_newton_finishes_what_dual_ascent_cannot(kind, layout, scale, tol, by_dual_ascent):
    rows, y = dataset(kind)
    rows[:, 1] *= scale
    model = estimator(kind, tol=tol, max_iter=30).fit(layout(rows), y)
    best = plain_minimum(kind, rows, y, 0)
    assert plain_objective(kind, rows, y, model) == pytest.approx(best, abs=1e-9)


@pytest.mark.parametrize("kind", ["logistic", "softmax"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_a_sample_that_misses_a_class_or_a_feature_does_no_harm(
    kind, layout, l1_ratio, monkeypatch
):
    samples, among = [], Problem.among
    monkeypatch.setattr(Problem, "among", lambda *given: samples.append(1) or among(*given))
    rows, y = dataset(kind, 14_000)
    rows[5:7, -1] = 50
    y[y == y.max()], y[5] = 0, y.max()
    model = estimator(kind, l1_ratio, len(y), 1e-5, tol=1e-9).fit(layout(rows), y)
    assert samples
    best = plain_minimum(kind, rows, y, l1_ratio, strength=1e-5)
    assert plain_objective(kind, rows, y, model, 1e-5) <= best + 1e-9


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("positive", [False, True])
def test_a_faint_lasso_on_wide_rows_is_the_exact_fit_of_least_l1_norm(layout, positive):
    rows, y = dataset("squares", 40, 150)
    rows[:, ::2] *= -1
    rows, y = rows[3:], y[3:]
    options = {"fit_intercept": False, "positive": positive, "tol": 1e-6, "max_iter": 20}
    model = estimator("squares", 1, strength=1e-8, **options).fit(layout(rows), y)
    signed = rows if positive else np.hstack([rows, -rows])
    least = optimize.linprog(np.ones(signed.shape[1]), A_eq=signed, b_eq=y).fun
    assert abs(model.coef_).sum() == pytest.approx(least, rel=1e-5)
    np.testing.assert_allclose(model.predict(rows), y, atol=1e-4)


def test_a_negligible_l1_term_takes_few_openings(monkeypatch):
    openings, through = [], automatic._through
    monkeypatch.setattr(automatic, "_through", lambda *given: openings.append(1) or through(*given))
    with pytest.warns(ConvergenceWarning):
        estimator("squares", 1, strength=1e-300, max_iter=1).fit(*dataset("squares", 10, 30))
    assert 0 < len(openings) < 10


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("solver", "l1_ratio"), [("auto", 0), ("auto", 0.5), ("saga", 0.5)])
def test_empty_columns_cost_only_their_coefficients(kind, solver, l1_ratio):
    rows, y = dataset(kind)
    narrow, width = sparse.csr_array(rows), 2_000_000
    places = np.linspace(7, width - 1, rows.shape[1]).astype(np.int32)
    wide = sparse.csr_array((narrow.data, places[narrow.indices], narrow.indptr), (len(y), width))
    expected = estimator(kind, l1_ratio, solver=solver).fit(narrow, y)
    model = estimator(kind, l1_ratio, solver=solver, warm_start=True).fit(wide, y)
    assert np.count_nonzero(model.coef_) == np.count_nonzero(expected.coef_)
    np.testing.assert_allclose(weights_of(model)[[*places, -1]], weights_of(expected), atol=1e-8)
    tracemalloc.start()
    model.set_params(tol=1e-6).fit(wide, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(model.history_) == 1
    assert peak < 1.5 * model.coef_.nbytes
