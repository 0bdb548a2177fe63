"""Inputs on which a fit could end at once, or on the wrong data, without a word."""

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize

from noisebatch.errors import InputError
from noisebatch.formats.svmlight import read_svmlight
from noisebatch.linear import ElasticNet, LogisticRegression


def test_a_strong_penalty_still_ranks_the_examples():
    rows, labels = load_breast_cancer(return_X_y=True)
    model = LogisticRegression(alpha=1e6).fit(rows := normalize(rows), labels)
    assert roc_auc_score(labels, model.decision_function(rows)) > 0.9


def test_a_missing_target_is_named():
    with pytest.raises(InputError, match="missing"):
        ElasticNet().fit(np.eye(3), np.array([1, None, 2], object))


def test_a_hash_in_a_label_is_not_a_comment(tmp_path):
    (path := tmp_path / "rows").write_text("# head\nC# 1:1 2:3 # note\nC 1:-1\nC # no feature\n")
    data = read_svmlight([path])
    assert data.classes == ["C", "C#"]
    assert data.rows[0].toarray().tolist() == [[1, 3], [-1, 0], [0, 0]]


def test_labels_that_never_repeat_are_not_taken_for_classes(tmp_path):
    (path := tmp_path / "rows").write_text("".join(f"{150 * n} 1:{n}\n" for n in range(12)))
    assert read_svmlight([path]).classes is None
