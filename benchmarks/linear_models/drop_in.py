"""Run the installed scikit-learn's tests of `LogisticRegression` and `ElasticNet` on ours.

It exits with 1 if a test fails that is not a known difference. Arguments go to pytest.
"""

import inspect
import re
import sys
from collections import Counter
from pathlib import Path

import pytest
from sklearn import linear_model

from noisebatch import linear

FILES = ("logistic", "sag", "coordinate_descent", "sparse_coordinate_descent", "common")
OURS = re.compile(r"\b(LogisticRegression|ElasticNet)\b")

DIFFERENCES = {
    "it expects the unconverged answer of one of scikit-learn's own solvers": [
        "test_logistic_cv_multinomial_score",
        "test_sag_classifier_computed_correctly",
        "test_sag_multiclass_computed_correctly",
        "test_binary_classifier_class_weight",
        "test_liblinear_dual_random_state",
    ],
    "it counts the iterations of one of those solvers": [
        "test_newton_cholesky_fallback_to_lbfgs",
        "test_warm_start_convergence_with_regularizer_decrement",
    ],
    "it expects the refusal of a problem that is solved here": [
        "test_check_solver_option",
        "test_liblinear_multiclass_raises",
        "test_liblinear_with_large_values",
        "test_large_sparse_matrix",
        "test_step_size_alpha_error",
        "test_check_input_false",
    ],
    "precompute and copy_X have no effect": [
        "test_elasticnet_precompute_incorrect_gram",
        "test_overridden_gram_matrix",
        "test_enet_copy_X_False_check_input_False",
    ],
    "float32 stays float32 under liblinear too": ["test_dtype_match"],
    "set_callbacks, and the metadata that fit passes on to them, are not supported": [
        "test_logistic_regression_callback_support",
        "test_logistic_regression_fit_stopped_by_callback",
        "test_logistic_regression_callback_metadata",
        "test_logistic_regression_callbacks_receive_sample_weight",
        "test_logistic_regression_passing_params_without_enabling_metadata_routing",
    ],
    "the tags say that liblinear takes many classes, and nothing the Array API": ["test_tags"],
}
UNEXPECTED = "NO KNOWN REASON"
REASONS = {name: reason for reason, names in DIFFERENCES.items() for name in names}


def _in_any_words(expect):
    return lambda *given, match=None, **options: expect(*given, **options)


class Swap:
    def __init__(self):
        self.failures = Counter()

    def pytest_sessionstart(self):
        linear_model.LogisticRegression = linear.LogisticRegression
        linear_model.ElasticNet = linear.ElasticNet
        # Our messages have their own words, so only their kinds are compared.
        pytest.warns, pytest.raises = map(_in_any_words, (pytest.warns, pytest.raises))

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if OURS.search(inspect.getsource(item.function))]

    def pytest_runtest_logreport(self, report):
        if report.failed:
            name = report.nodeid.partition("::")[2].partition("[")[0]
            self.failures[REASONS.get(name, UNEXPECTED)] += 1


if __name__ == "__main__":
    folder, swap = Path(linear_model.__file__).parent / "tests", Swap()
    paths = [str(folder / f"test_{name}.py") for name in FILES]
    options = ["-q", "--tb=no", "-p", "no:cacheprovider", "--disable-warnings", *sys.argv[1:]]
    status = pytest.main([*paths, *options], [swap])
    for reason, count in swap.failures.most_common():
        print(f"{count:3} failed: {reason}")
    sys.exit(status > pytest.ExitCode.TESTS_FAILED or UNEXPECTED in swap.failures)
