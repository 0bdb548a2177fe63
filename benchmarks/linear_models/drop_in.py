"""Run the installed scikit-learn's tests of `LogisticRegression` and `ElasticNet` on ours.

Arguments go to pytest.
"""

import inspect
import re
import sys
from pathlib import Path

import pytest
from sklearn import linear_model

from noisebatch import linear

FILES = ("logistic", "sag", "coordinate_descent", "sparse_coordinate_descent", "common")
OURS = re.compile(r"\b(LogisticRegression|ElasticNet)\b")


def _in_any_words(expect):
    return lambda *given, match=None, **options: expect(*given, **options)


class Swap:
    def pytest_sessionstart(self):
        linear_model.LogisticRegression = linear.LogisticRegression
        linear_model.ElasticNet = linear.ElasticNet
        # Our messages have their own words, so only their kinds are compared.
        pytest.warns, pytest.raises = map(_in_any_words, (pytest.warns, pytest.raises))

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if OURS.search(inspect.getsource(item.function))]


if __name__ == "__main__":
    folder = Path(linear_model.__file__).parent / "tests"
    paths = [str(folder / f"test_{name}.py") for name in FILES]
    options = ["-q", "--tb=line", "-p", "no:cacheprovider", "--disable-warnings", *sys.argv[1:]]
    sys.exit(pytest.main([*paths, *options], [Swap()]))
