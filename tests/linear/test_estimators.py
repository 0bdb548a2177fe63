"""The estimators as scikit-learn's users meet them."""

import pickle
import warnings

import numpy as np
import pytest
from scipy import sparse
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from support.linear_problems import KINDS, dataset, estimator, weights_of

from noisebatch.errors import InputError
from noisebatch.linear import ElasticNet, LogisticRegression

pytestmark = pytest.mark.filterwarnings(
    "error::sklearn.exceptions.ConvergenceWarning", "error::FutureWarning"
)
BOTH = [LogisticRegression, ElasticNet]


@pytest.mark.parametrize("kind", BOTH)
def test_scikit_learns_own_checks_pass(kind):
    results = check_estimator(kind(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 50


@pytest.mark.parametrize("kind", BOTH)
def test_every_parameter_of_scikit_learn_is_taken(kind):
    theirs = getattr(linear_model, kind.__name__)().get_params()
    ours = {name: value for name, value in kind().get_params().items() if name != "n_jobs"}
    assert ours == theirs | {"solver": "auto", "tol": 1e-6, "max_iter": 1000}


@pytest.mark.parametrize(
    ("kind", "model", "grid"),
    [
        ("softmax", LogisticRegression(), {"logisticregression__alpha": [1e6, 1]}),
        ("squares", ElasticNet(), {"elasticnet__alpha": [100, 0.01]}),
    ],
)
def test_a_grid_search_over_a_pipeline_finds_the_useful_setting(kind, model, grid):
    search = GridSearchCV(make_pipeline(StandardScaler(), model), grid, cv=3).fit(*dataset(kind))
    assert search.best_index_ == 1
    assert pickle.loads(pickle.dumps(search)).score(*dataset(kind)) > 0.6


@pytest.mark.parametrize("kind", ["logistic", "softmax"])
@pytest.mark.parametrize(
    "options",
    [
        {"alpha": 3, "solver": "newton-cholesky"},
        {"alpha": 0, "solver": "newton-cg"},
        {"alpha": 3, "solver": "lbfgs", "fit_intercept": False, "class_weight": {0: 3, 1: 0.5}},
        {"alpha": 3, "solver": "newton-cg", "class_weight": "balanced"},
        {"alpha": 2, "solver": "saga", "l1_ratio": 0.4, "random_state": 0},
        {"alpha": 2, "solver": "saga", "l1_ratio": 1, "random_state": 0},
        {"alpha": 2, "solver": "newton-cd-gram", "l1_ratio": 0.4},
    ],
    ids=str,
)
def test_logistic_regression_fits_what_scikit_learn_fits(kind, options):
    rows, labels = dataset(kind)
    weights = np.random.default_rng(0).uniform(0.5, 1.5, len(labels))
    ours, theirs = (
        model(tol=1e-12, max_iter=5000, **options).fit(rows, labels, weights)
        for model in (LogisticRegression, linear_model.LogisticRegression)
    )
    assert ours.coef_.shape == theirs.coef_.shape
    np.testing.assert_allclose(weights_of(ours), weights_of(theirs), atol=1e-4)
    np.testing.assert_allclose(ours.predict_proba(rows), theirs.predict_proba(rows), atol=1e-4)


@pytest.mark.parametrize("targets", [(), (1,), (3,)])
@pytest.mark.parametrize(
    "options",
    [{"l1_ratio": 1}, {"l1_ratio": 0.3, "fit_intercept": False}, {"positive": True}],
    ids=str,
)
def test_elastic_net_fits_what_scikit_learn_fits(targets, options):
    rows, y = dataset("squares")
    random = np.random.default_rng(0)
    y = (y + random.normal(size=(*targets, len(y)))).T
    weights = random.uniform(0.5, 1.5, len(y))
    ours, theirs = (
        model(0.05, tol=1e-13, **options).fit(rows, y, weights)
        for model in (ElasticNet, linear_model.ElasticNet)
    )
    for name in ("coef_", "intercept_", "n_iter_", "dual_gap_"):
        assert np.shape(getattr(ours, name)) == np.shape(getattr(theirs, name))
    np.testing.assert_allclose(ours.predict(rows), theirs.predict(rows), atol=1e-6)
    np.testing.assert_array_equal(ours.coef_ == 0, theirs.coef_ == 0)


@pytest.mark.parametrize("shape", [(400, 150), (80, 400)])
@pytest.mark.parametrize("intercept", [True, False])
def test_a_lasso_whose_working_set_changes_fits_what_scikit_learn_fits(shape, intercept):
    rows, y = dataset("squares", *shape)
    weights = np.random.default_rng(0).uniform(0.1, 2, len(y))
    ours, theirs = (
        model(0.05, l1_ratio=1, fit_intercept=intercept, tol=1e-12, max_iter=10**5)
        for model in (ElasticNet, linear_model.ElasticNet)
    )
    fitted = [weights_of(model.fit(rows, y, weights)) for model in (ours, theirs)]
    np.testing.assert_allclose(*fitted, atol=1e-7)


def test_the_ends_of_elastic_net_are_ridge_and_least_squares():
    rows, y = dataset("squares")
    ridge, plain = linear_model.Ridge(0.1 * len(y)), linear_model.LinearRegression()
    for ours, theirs in [(ElasticNet(0.1, l1_ratio=0), ridge), (ElasticNet(0), plain)]:
        np.testing.assert_allclose(weights_of(ours.fit(rows, y)), weights_of(theirs.fit(rows, y)))


@pytest.mark.parametrize("C", [0.25, np.inf])
def test_the_older_parameter_c_is_obeyed(C):
    data = dataset("logistic")
    with pytest.warns(FutureWarning, match="set alpha"):
        model = LogisticRegression(C=C).fit(*data)
    expected = LogisticRegression(alpha=1 / C).fit(*data)
    np.testing.assert_array_equal(weights_of(model), weights_of(expected))
    with pytest.raises(InputError, match="not both"):
        model.set_params(alpha=2).fit(*data)


def complaints(model, data):
    """The kinds of warning that a fit gives, with a refusal as a `UserWarning`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model.fit(*data)
        except ValueError:
            assert isinstance(model, linear_model.LogisticRegression)
            assert not isinstance(model, LogisticRegression)
            warnings.warn("refused", stacklevel=1)
    return {each.category for each in caught} - {ConvergenceWarning}


@pytest.mark.parametrize("kind", ["logistic", "softmax"])
@pytest.mark.parametrize("solver", ["auto", "lbfgs", "liblinear", "newton-cd", "sag"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"l1_ratio": 1},
        {"l1_ratio": 0.5},
        {"alpha": 0},
        {"alpha": 0, "l1_ratio": 1},
        {"C": 3},
        {"dual": True},
        {"dual": False},
        {"intercept_scaling": 2},
    ],
    ids=str,
)
def test_what_scikit_learn_warns_of_or_refuses_earns_a_warning(kind, solver, options):
    ours, theirs = (
        complaints(model(solver=solver, **options), dataset(kind))
        for model in (LogisticRegression, linear_model.LogisticRegression)
    )
    assert ours == theirs


def test_scikit_learns_callbacks_are_not_ignored_in_silence():
    with pytest.warns(UserWarning, match="not supported"):
        LogisticRegression(solver="lbfgs").set_callbacks(object())


@pytest.mark.parametrize("kind", KINDS)
def test_a_warm_start_at_the_optimum_has_nothing_to_do(kind):
    rows, y = dataset(kind)
    rows = rows + 3  # so that the solver works on a centred copy
    model = estimator(kind, solver="saga", tol=1e-12, warm_start=True).fit(rows, y)
    first = weights_of(model)
    assert len(model.history_) > 3
    assert len(model.set_params(tol=1e-9).fit(rows, y).history_) == 1
    np.testing.assert_allclose(weights_of(model), first, atol=1e-9)
    with pytest.raises(InputError, match="warm_start"):
        model.fit(rows[:, 1:], y)


def test_a_warm_start_from_an_l1_fit_reaches_the_l2_optimum():
    data = dataset("softmax")
    model = estimator("softmax", 1, warm_start=True).fit(*data).set_params(l1_ratio=0).fit(*data)
    expected = estimator("softmax").fit(*data)
    np.testing.assert_allclose(weights_of(model), weights_of(expected), atol=1e-8)


@pytest.mark.parametrize("kind", KINDS)
def test_stopping_short_warns_and_the_history_shows_every_iteration(kind):
    seen = []
    with pytest.warns(ConvergenceWarning, match="after 2 iterations at a gap of .* Raise max_iter"):
        model = estimator(kind, solver="svrg", max_iter=2).fit(*dataset(kind), callback=seen.append)
    assert seen == model.history_
    assert [(record.iteration, record.grad_evals) for record in seen] == [
        (0, 0),
        (1, 200),
        (2, 600),
    ]
    assert model.dual_gap_ == seen[-1].gap


def test_a_seed_fixes_the_fit():
    def fit(seed):
        model = estimator("logistic", solver="saga", tol=1e-3, random_state=seed)
        return weights_of(model.fit(*dataset("logistic")))

    assert (fit(1) == fit(1)).all()
    assert (fit(1) != fit(2)).any()


def test_an_interrupted_fit_leaves_no_coefficients():
    def interrupt(_):
        raise KeyboardInterrupt

    model = LogisticRegression()
    with pytest.raises(KeyboardInterrupt):
        model.fit(*dataset("logistic"), callback=interrupt)
    assert not hasattr(model, "coef_")


@pytest.mark.parametrize(
    "model",
    [
        *(LogisticRegression(C=value) for value in (0, np.nan, "1")),
        LogisticRegression(l1_ratio=1.5),
        LogisticRegression(alpha=-1),
        LogisticRegression(solver="adam"),
        LogisticRegression(fit_intercept="no"),
        *(ElasticNet(alpha=value) for value in (-1, np.inf)),
        *(ElasticNet(max_iter=value) for value in (-1, 2.5)),
        ElasticNet(tol=-1),
        ElasticNet(selection="greedy"),
        ElasticNet(random_state=-1),
        LogisticRegression(class_weight="even"),
        LogisticRegression(dual="yes"),
        LogisticRegression(intercept_scaling=0),
    ],
    ids=repr,
)
def test_a_bad_parameter_is_named(model):
    name = repr(model).partition("(")[2].partition("=")[0]
    with pytest.raises(InputError, match=f"^{name} must be"):
        model.fit(*dataset("logistic"))


@pytest.mark.parametrize("layout", [sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize(
    ("part", "place", "value"),
    [("indices", 5, 10**9), ("indices", 5, -1), ("indptr", 3, 10**9), ("indptr", -1, 10**9)],
)
def test_a_corrupt_sparse_matrix_is_refused(layout, part, place, value):
    rows, labels = dataset("logistic")
    matrix = layout(rows)
    getattr(matrix, part)[place] = value
    with pytest.raises(InputError, match=f"X.{part}"):
        LogisticRegression().fit(matrix, labels)


@pytest.mark.filterwarnings("ignore:overflow")
def test_other_bad_data_is_refused():
    rows, labels = dataset("logistic")
    with pytest.raises(InputError, match="negative"):
        LogisticRegression().fit(rows, labels, -np.ones(len(labels)))
    with pytest.raises(InputError, match="only one class"):
        LogisticRegression().fit(rows, 0 * labels)
    with pytest.raises(InputError, match="over the limit"):
        LogisticRegression().fit(sparse.csr_array((2, 10**12)), [0, 1])
    for solver in ("newton", "saga", "fista"):
        with pytest.raises(InputError, match="overflow"):
            ElasticNet(solver=solver).fit(rows, labels * 1e200)
        with pytest.raises(InputError, match="overflow"):
            LogisticRegression(solver=solver).fit(rows * 1e200, labels)
