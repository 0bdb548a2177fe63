"""The best weights, patience, bounded validation, and starting from an earlier run."""

import shutil

import numpy as np
import own
import pandas as pd
import pytest
import torch
from PIL import Image
from support.runs import BLOBS, PLANE, SMALL

import noisebatch
from noisebatch.data.splits import Holdout
from noisebatch.runs.folder import RunFolder

OVERFITS = (
    "data=custom data._target_=own.blobs +data.size=60 data.val_fraction=0.4 model=mlp "
    "model.widths=[64] optimizer=adamw optimizer.lr=0.05 budget.steps=60 evaluation.times=20"
)


def val_loss(folder, weights):
    x, y = own.blobs(60)[Holdout(0.4).deal(np.zeros(60, int), False, False)[1]]
    return torch.nn.functional.cross_entropy(noisebatch.load_model(folder, weights)(x), y).item()


@pytest.mark.parametrize("final", ["last", "best"])
@pytest.mark.parametrize("more", ["", "optimizer=sgd optimizer.lr=0.2 optimizer.average=true"])
def test_both_weights_are_kept_and_the_final_figures_say_which(train, final, more):
    run = train(f"{OVERFITS} {more} final_weights={final}")
    losses = run.column("val_loss")
    expected = {"best": min(losses), "last": losses[-1]}
    assert expected["best"] < expected["last"]
    assert run.summary["best_step"] == 3 * (1 + losses.index(min(losses)))
    assert run.summary["val_loss"] == pytest.approx(expected[final])
    assert run.summary["final_weights"] == final and f"are of the {final}" in run.stdout
    for weights in ("best", "last", None):
        assert val_loss(run.folder, weights) == pytest.approx(expected[weights or final], rel=1e-5)


def test_patience_ends_a_run_and_survives_a_resume(train, monkeypatch):
    command = f"{OVERFITS} loss._target_=own.SignallingLoss +loss.classify=true patience=6"
    run = train(command)
    assert run.summary["steps"] == run.summary["best_step"] + 18 < 60
    assert (run.summary["status"], run.summary["final_weights"]) == ("finished", "best")
    with monkeypatch.context() as patch:
        patch.setenv("SEND", f"SIGTERM:{run.summary['steps']}")
        stopped = train(command, fails=True)
    assert stopped.summary["status"] == "interrupted"
    for _ in range(2):
        train(f"resume={stopped.folder}", folder=stopped.folder).assert_same_run_as(run)
    assert "needs validation" in train(f"{command} data.val_fraction=0", fails=True).stderr


def test_the_best_may_be_judged_by_the_metric(train):
    run = train(f"{OVERFITS} best_by=metric final_weights=best")
    figures = zip(run.column("val_accuracy"), run.column("val_loss"), strict=True)
    best = max(figures, key=lambda pair: (pair[0], -pair[1]))
    assert (run.summary["val_accuracy"], run.summary["val_loss"]) == pytest.approx(best)


@pytest.mark.parametrize(("examples", "read"), [("auto", 512), ("100", 100), ("all", 2000)])
def test_validation_is_bounded_and_the_final_figures_are_whole(train, monkeypatch, examples, read):
    command = f"{BLOBS} +data.size=5000 data.val_fraction=0.4 data.test_fraction=0 budget.steps=10"
    whole, seen, forward = train(f"{command} evaluation.examples=all"), [], own.Net.forward
    monkeypatch.setattr(
        own.Net,
        "forward",
        lambda net, x: seen.append(len(x) * (not net.training)) or forward(net, x),
    )
    run = train(f"{command} evaluation.examples={examples}")
    assert sum(seen) == 10 * read + 2000 * (read < 2000)
    assert run.summary["val_loss"] == whole.summary["val_loss"]


def test_a_run_goes_on_from_another_with_its_settings(train):
    first = train(f"{PLANE} +data.size=200 optimizer=adamw optimizer.lr=0.02 budget.samples=3000")
    still = train(f"init_from={first.folder} optimizer.lr=1e-12 budget.steps=70 +data.size=200")
    assert still.summary["steps"] == 70
    assert still.summary["test_loss"] == pytest.approx(first.summary["test_loss"])
    more = train(f"init_from={first.folder}")
    assert (more.summary["samples"], more.column("lr")[0]) == (3000, 0.02)
    assert more.summary["val_loss"] < first.summary["val_loss"]
    assert train(f"init_from={first.folder} optimizer=sgd default_lr=usual").column("lr")[0] == 0.05
    message = train(f"init_from={first.folder} {SMALL}", fails=True).stderr
    assert "only one of the two models has" in message
    shutil.rmtree(first.folder)
    assert train(f"resume={more.folder}", folder=more.folder).summary["status"] == "finished"


def test_the_arguments_of_ones_own_code_are_inherited(train):
    data = "data=custom data._target_=own.labelled +data.labels=[0,1] +data.kwargs.hole=null"
    loss = "loss._target_=torch.nn.CrossEntropyLoss +loss.reduction=mean +loss.label_smoothing=1e-5"
    first = train(f"{SMALL} {data} {loss} budget.steps=2")
    later = train(f"init_from={first.folder} +data.kwargs.size=50")
    before, after = (RunFolder(run.folder).read_config() for run in (first, later))
    assert after["loss"] == before["loss"]
    assert after["data"] == before["data"] | {"kwargs": {"hole": None, "size": 50}}


@pytest.mark.parametrize("new", [["bee", "cat"], ["bee", "cat", "dog"]])
def test_other_classes_keep_the_rest_of_the_model_and_its_preprocessing(train, tmp_path, new):
    for top, names, level in (("old", ["cat", "dog"], 9), ("new", new, 200)):
        for name in names:
            (folder := tmp_path / top / name).mkdir(parents=True)
            for index in range(6):
                Image.new("RGB", (4, 4), (level + index,) * 3).save(folder / f"{index}.png")
    old = train(f"data=image_folder data.path=old data.image_size=4 {SMALL} budget.steps=3")
    run = train(f"init_from={old.folder} data=image_folder data.path=new optimizer.lr=1e-12")
    before, after = (noisebatch.load_model(each.folder) for each in (old, run))
    images, kept = torch.rand(5, 3, 4, 4), len(new) - 1
    assert after.classes == new
    torch.testing.assert_close(after(images)[:, 1:], before(images)[:, :kept])


def test_a_table_keeps_the_columns_that_the_weights_know(train):
    x = np.linspace(0, 1, 50)
    frame = pd.DataFrame({"x": x, "c": ["a", "b"] * 25, "y": 1000.5 * x})
    frame.to_csv("old.csv", index=False)
    frame.assign(x=x + 5, c=["b", "new"] * 25)[["y", "c", "x"]].to_csv("new.csv", index=False)
    old = train("data=table data.path=old.csv data.target=y model.widths=[8] budget.steps=3")
    run = train(f"init_from={old.folder} data.path=new.csv optimizer.lr=1e-12")
    torch.testing.assert_close(*(noisebatch.load_model(r.folder)(frame) for r in (old, run)))
