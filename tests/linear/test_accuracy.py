"""A fit's coefficients, and not only its objective, are close to the optimum."""

import numpy as np
import pytest
from scipy import special
from sklearn import datasets, linear_model
from sklearn.preprocessing import scale
from support.linear_problems import plain_minimum, plain_objective

from noisebatch import linear
from noisebatch.linear.objective.losses import Logistic

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize(
    ("name", "kind", "options", "exact"),
    [
        ("breast_cancer", "LogisticRegression", {}, {"solver": "newton-cholesky"}),
        ("breast_cancer", "LogisticRegression", {"l1_ratio": 0.5}, {}),
        ("iris", "LogisticRegression", {"alpha": 0.01}, {"solver": "newton-cholesky"}),
        ("iris", "LogisticRegression", {"alpha": 1000}, {"solver": "newton-cholesky"}),
        ("diabetes", "ElasticNet", {"alpha": 0.1}, {}),
        ("diabetes", "ElasticNet", {"alpha": 0.01, "l1_ratio": 1}, {}),
    ],
)
@pytest.mark.parametrize("tol", [1e-2, 1e-4, 1e-6])
def test_coefficients_are_as_close_as_scikit_learns_at_the_same_tol(
    name, kind, options, exact, tol
):
    rows, y = getattr(datasets, f"load_{name}")(return_X_y=True)

    def fit(module, **more):
        return getattr(module, kind)(max_iter=10**5, **options, **more).fit(scale(rows), y).coef_

    best = fit(linear_model, tol=1e-14, **exact)
    ours, theirs = (abs(fit(module, tol=tol) - best).max() for module in (linear, linear_model))
    assert ours <= theirs


@pytest.mark.parametrize("solver", ["auto", "saga"])
def test_a_warm_path_on_separable_classes_keeps_moving_at_the_default_tol(solver):
    """The objective soon falls far below `tol`, so that alone would end each fit at once."""
    rows, y = (part[:100] for part in datasets.load_iris(return_X_y=True))
    model = linear.LogisticRegression(l1_ratio=1, solver=solver, warm_start=True, random_state=0)
    for strength in np.geomspace(0.1, 1e-8, 8):
        model.set_params(alpha=100 * strength).fit(rows, y)
        best = plain_minimum("logistic", rows, y, 1, strength=strength)
        assert plain_objective("logistic", rows, y, model, strength) <= best * (1 + 1e-4)


def test_the_logistic_loss_loses_no_digit_at_any_margin():
    sizes = np.geomspace(1e-12, 600, 200)
    for margin in (*sizes, *-sizes, 0.0):
        found = Logistic([0]).evaluate(np.array([[margin]]), np.ones(1))
        p, rest = special.expit([margin, -margin])
        expected = [np.logaddexp(0, margin), p, p * rest]
        found = [found.value, found.pulls.item(), found.curvatures.item()]
        np.testing.assert_allclose(found, expected, rtol=2e-15)
