"""Labels and values that could be misread, in a Dataset and in svmlight files."""

import own
import pytest

import noisebatch
from noisebatch.errors import InputError
from noisebatch.formats.svmlight import read_svmlight

OWN = "data=custom data._target_=own.labelled budget.steps=40"
NET = "model=custom model._target_=own.Net"


@pytest.mark.parametrize(
    "settings",
    [
        "model=linear",
        "model=mlp model.widths=[8]",
        f"{NET} loss._target_=torch.nn.BCEWithLogitsLoss",
        f"{NET} loss._target_=torch.nn.SoftMarginLoss",
        "model=linear +data.labels=[-1.0,1.0] data.task=classification",
    ],
)
def test_signs_are_two_classes(train, settings):
    run = train(f"{OWN} {settings}")
    assert run.summary["test_accuracy"] > 0.9
    assert 0 < run.summary["test_loss"] < 0.5
    x, y = own.labelled().tensors
    clear = x[:, 0].abs() > 0.5
    assert noisebatch.load_model(run.folder).predict(x[clear]) == list(map(str, y[clear].tolist()))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("+data.labels=[-1,0,1]", "training data has the label -1"),
        ("+data.labels=[0,1,2] data.num_classes=2", "training data has the label 2"),
        ("+data.hole=7 data.val_fraction=0 data.test_fraction=0", "the input of example 7 holds"),
        ("+data.test._target_=own.labelled +data.test.hole=9", "test data, the input of example 9"),
        (
            "+data.size=5000 +data.hole=4900 +data.stream=true data.stream_holdout=9",
            "training data",
        ),
    ],
)
def test_a_faulty_example_is_named(train, settings, message):
    run = train(
        f"{OWN} model=linear controller=fixed controller.batch_size=200 {settings}", fails=True
    )
    assert run.status == 2
    assert message in run.stderr
    assert run.stderr.count("\n") == 1


def write(path, labels, first=1):
    path.write_text("".join(f"{label} {first}:1 {first + 1}:2\n" for label in labels))
    return path


@pytest.mark.parametrize(("classes", "stray"), [(2, 0.5), (20, 77)])
def test_a_stray_label_does_not_make_a_regression(tmp_path, classes, stray):
    path = write(tmp_path / "a", [*(row % classes for row in range(300)), stray])
    with pytest.raises(InputError, match=rf"line 301: the label {stray} .*data\.task"):
        read_svmlight([path])
    assert read_svmlight([path], "regression").classes is None


@pytest.mark.parametrize("firsts", [(0, 1), (1, 0)])
def test_files_that_count_from_0_and_from_1_are_not_mixed(tmp_path, firsts):
    paths = [write(tmp_path / str(first), [0, 1], first) for first in firsts]
    with pytest.raises(InputError, match=r"0 has a feature index 0 and .*1 has none"):
        read_svmlight(paths)
    assert read_svmlight(paths, check_indices=False).rows[0].shape == (2, 3)
