"""A user's data sets and models as they are usually written."""

import own
import pytest
import torch
from support.runs import SMALL

import noisebatch

TOKENS = (
    "data=custom data._target_=own.sentences model=custom model._target_=own.FirstToken "
    "optimizer.lr=0.5 budget.steps=20"
)
RECORDS = f"data=custom data._target_=own.records {SMALL} budget.steps=30"


@pytest.mark.parametrize(
    "settings",
    [
        "data.collate_fn=own.pad",
        "+data.form=dict +data.collate_fn._target_=own.pad +data.collate_fn.value=0",
    ],
)
def test_a_collate_function_pads_each_batch(train, settings):
    run = train(f"{TOKENS} {settings} controller.C=32 device.chunk_size=32")
    assert run.summary["test_accuracy"] == 1
    assert len(set(run.column("batch_size"))) > 2
    ids = torch.tensor([[8, 0], [1, 8]])
    inputs = {"attention_mask": ids > 0, "input_ids": ids} if "dict" in settings else ids
    assert noisebatch.load_model(run.folder).predict(inputs) == ["1", "0"]


def test_dict_examples_reach_a_built_in_model(train):
    run = train(f"{RECORDS} data.target_key=sign data.ignore_keys=[note]")
    pairs = train(f"data=custom data._target_=own.signs {SMALL} budget.steps=30")
    assert run.summary["test_loss"] == pairs.summary["test_loss"]
    assert run.summary["test_accuracy"] > 0.8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (TOKENS, "data.collate_fn"),
        (f"{TOKENS} data.collate_fn=own.pad data.workers=2", "data.workers=0"),
        (f"{TOKENS} data.collate_fn=own.pad +data.form=dict +data.copied=true", "shift them"),
        (RECORDS, "data.target_key must name the target beside the inputs; the examples have x"),
        (f"{RECORDS} data.target_key=sign", "data.ignore_keys=[note]"),
        (f"{TOKENS} model.name=bert", "kwargs.name"),
        (f"{TOKENS} +model.name=bert", "+model.kwargs.name="),
    ],
)
def test_what_cannot_work_is_one_line(train, settings, message):
    run = train(settings, fails=True)
    assert (run.status, run.stderr.count("\n")) == (2, 1)
    assert message in run.stderr


def test_arguments_may_be_named_as_settings_are(train):
    torch.save({("a", "b"): own.signs().tensors, ("c", "none"): own.blobs(9).tensors}, "sets.pt")
    run = train(
        f"{SMALL} data=custom data._target_=own.from_file +data.file=sets.pt budget.steps=1 "
        "+data.kwargs.name=a +data.kwargs.task=b +data.val._target_=own.from_file "
        "+data.val.file=sets.pt +data.val.name=c"
    )
    assert "360 training, 9 validation" in run.stdout


def test_large_targets_learn_at_the_default_rate(train):
    run = train(f"{SMALL} data=custom data._target_=own.prices budget.steps=60")
    x, y = own.prices().tensors
    assert run.summary["test_rmse"] < 5000
    assert (noisebatch.load_model(run.folder).predict(x)[:, 0] - y).abs().mean() < 5000


def test_nan_late_in_a_stream_of_test_data_is_named(train):
    stream = "+data.test._target_=own.labelled +data.test.stream=true +data.test.size=5000"
    command = f"{SMALL} data=custom data._target_=own.labelled {stream} +data.test.hole=4999"
    run = train(f"{command} budget.steps=1", fails=True)
    assert "test data, the input of example 4999" in run.stderr
