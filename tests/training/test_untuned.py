"""Rates that a run finds for itself, and what it says of the outcome."""

import math

import pytest
from support.runs import BLOBS, SMALL

from noisebatch.control import CostController, Observation
from noisebatch.runs.folder import RunFolder
from noisebatch.training.health.trend import Trend

PLANE = "data=custom data._target_=own.Plane model=custom model._target_=own.Net"
AUTO = "experiment=auto controller.step_cost=40"
HUNDREDS = "data=custom data._target_=own.in_hundreds model=custom model._target_=own.plain_mlp"


def stored(run):
    return RunFolder(run.folder).read_config()


@pytest.mark.parametrize(
    "settings",
    [
        f"{PLANE} +model.batch_norm=true +model.dropout=0.2 +data.jitter=0.1 data.workers=1",
        f"{PLANE} optimizer.average=true controller=auto controller.step_cost=9",
        f"{BLOBS} optimizer=svrg",
        f"{BLOBS} optimizer=saga data.val_fraction=0",
        f"{SMALL} optimizer=adamw data.crop=1",
        f"{SMALL} optimizer=muon",
        f"{SMALL} optimizer=adamw controller=cost controller.step_cost=20",
    ],
)
def test_pilots_leave_no_trace_but_their_rate(settings, train):
    run = train(f"{settings} optimizer.lr=auto budget.steps=30")
    assert run.summary["steps"] == 30 and len(run.summary["pilot_losses"]) >= 3
    assert "pilots that took" in run.stdout
    run.assert_same_run_as(
        train(f"{settings} optimizer.lr={run.summary['peak_lr']} budget.steps=30")
    )


def test_pilots_take_the_batch_that_the_cost_points_to(train):
    def pilots(controller):
        summary = train(f"{PLANE} {controller} optimizer=adamw budget.steps=30").summary
        return dict(summary["pilot_losses"])

    by_cost = pilots("controller=cost controller.step_cost=64 controller.max_batch=64")
    assert by_cost == pytest.approx(pilots("controller=fixed controller.batch_size=64"))


def test_pilots_are_the_default_for_ones_own_data_or_model(train):
    assert stored(train(f"{PLANE} budget.steps=2"))["optimizer"]["lr"] == "auto"
    assert stored(train(f"{SMALL} budget.steps=2"))["optimizer"]["lr"] == 0.05
    linear = "data=custom data._target_=own.Plane model=linear budget.steps=2"
    assert stored(train(linear))["optimizer"]["lr"] is None


def test_pilots_count_against_a_budget_in_seconds(train):
    run = train(f"{PLANE} optimizer.lr=auto budget.seconds=1")
    left, seconds = max(1 - run.summary["pilot_seconds"], 0.25), [0, *run.column("seconds")]
    assert seconds[-2] - 1e-4 < left < seconds[-1] + 1e-4


@pytest.mark.parametrize("choice", ["", "optimizer=adamw", AUTO])
def test_unscaled_data_learns_with_no_rate_given(choice, train):
    summary = train(f"{HUNDREDS} {choice} budget.steps=400").summary
    assert summary["outcome"] == "learned" and summary["test_rmse"] < 0.5 * math.hypot(100, 50)


def test_the_rate_and_the_decay_follow_the_budget(train):
    settings = f"{PLANE} experiment=auto controller=fixed controller.batch_size=32"
    short, long = (train(f"{settings} budget.steps={steps}") for steps in (50, 400))
    assert max(short.column("lr")) == pytest.approx(
        1.7 / math.sqrt(500 * 5 / 4), rel=0.02
    )  # 5 epochs
    assert max(long.column("lr")) == pytest.approx(1.7 / math.sqrt(850 * 9), rel=0.02)
    assert long.summary["recommended_lr_from"] == "budget" and "from the budget" in long.stdout


@pytest.mark.parametrize("start", ["by its weights", "init_from"])
def test_a_trained_start_is_tuned_by_pilots(start, train):
    settings = f"{PLANE} model._target_=own.trained_net"
    if start == "init_from":
        settings = f"init_from={train(f'{PLANE} {AUTO} budget.steps=20').folder}"
    run = train(f"{settings} experiment=auto budget.steps=90")
    assert "trained already" in run.stdout and stored(run)["optimizer"]["name"] == "adamw"
    assert run.summary["recommended_lr_from"] == "pilots"


@pytest.mark.parametrize("choice", [AUTO, "optimizer.lr=auto optimizer=adamw"])
def test_it_backs_off_from_a_blow_up_and_resumes_exactly(choice, train, monkeypatch):
    settings = f"{PLANE} {choice} budget.steps=60 checkpoint.every_steps=10 "
    settings += "loss._target_=own.BrittleLoss +loss.at=35"

    def afresh(*words, **options):
        monkeypatch.setenv("FAILED", "")
        return train(*words, **options)

    whole = afresh(settings)
    assert whole.summary["backed_off_at"] == [35] and whole.summary["outcome"] == "learned"
    assert "half the rate" in whole.stderr and "halved at step 35" in whole.stdout
    before_the_run = whole.summary.get("pilot_losses", [])
    monkeypatch.setenv("SEND", f"SIGTERM:{8 * len(before_the_run) + 33}")
    stopped = afresh(settings, fails=True)
    assert 0 < len(stopped.rows) < 35
    monkeypatch.delenv("SEND")
    resumed = afresh(f"resume={stopped.folder}", folder=stopped.folder)
    resumed.assert_same_run_as(whole)


@pytest.mark.parametrize("cost", [2, 30, 10**6])
def test_the_batch_follows_the_measured_cost_which_repeats_the_run(cost):
    def sizes(controller, seconds):
        state, found = controller.start(), []
        for _ in range(40):
            found.append(size := controller.size(state))
            state = controller.update(state, Observation(None, 8.0, seconds(size), True))
        return found, controller.costs(state)["step_cost"]

    found, measured = sizes(CostController(), lambda size: 1e-3 * (cost + size))
    assert measured == min(cost, 16 * 4096) and found[:4] == [4, 4, 4, 16]
    assert found[-1] == pytest.approx(min(max(1.5 * cost, 4), 4096), rel=0.2)
    assert sizes(CostController(step_cost=measured), lambda _: 1.0)[0] == found


def test_a_first_loss_near_zero_makes_no_rise_a_blow_up(train):
    settings = f"{PLANE} optimizer.lr=auto loss._target_=own.QuietStart budget.steps=60"
    summary = train(settings).summary
    assert summary["outcome"] == "learned" and summary["backed_off_at"] == []


def test_two_ranks_choose_the_rate_of_one_process(train):
    settings = f"{PLANE} optimizer=muon controller=fixed budget.steps=20 device.precision=64"
    ranks, alone = train(f"{settings} device=ddp device.accelerator=cpu"), train(settings)
    assert ranks.summary["peak_lr"] == alone.summary["peak_lr"]
    assert ranks.summary["test_loss"] == pytest.approx(alone.summary["test_loss"], rel=1e-5)


def test_a_signal_stops_the_pilots(train, monkeypatch):
    monkeypatch.setenv("SEND", "SIGTERM:5")
    run = train(f"{PLANE} optimizer.lr=auto loss._target_=own.SignallingLoss", fails=True)
    assert run.status == 143 and "while trying rates" in run.stderr
    monkeypatch.delenv("SEND")
    assert train(f"resume={run.folder}", folder=run.folder).summary["pilot_losses"]


@pytest.mark.parametrize(
    ("settings", "outcome", "words"),
    [
        (f"{PLANE} optimizer.lr=50", "diverged", "loss is"),
        (f"{HUNDREDS} optimizer.lr=1e-12", "learned_nothing", "predicting the mean"),
        (f"{SMALL} optimizer=adamw optimizer.lr=30", "learned_nothing", "commonest class"),
    ],
)
def test_a_hopeless_run_recommends_nothing_and_says_why(settings, outcome, words, train):
    summary = train(f"{settings} budget.steps=40", fails=outcome == "diverged").summary
    assert summary["outcome"] == outcome and words in summary["outcome_reason"]
    assert summary["recommended_batch"] is summary["recommended_lr"] is None


def test_a_rate_that_was_given_is_labelled_so(train):
    run = train(f"{PLANE} optimizer.lr=0.05 budget.steps=40")
    assert run.summary["recommended_lr_from"] == "given" and "(yours, scaled" in run.stdout


def test_a_run_that_overfits_says_so(train):
    run = train(
        "model=mlp data.val_fraction=0.75 optimizer=adamw optimizer.lr=0.02 budget.steps=60"
    )
    assert run.summary["outcome"] == "overfitted" and "validation loss rose" in run.stdout
    assert run.summary["recommended_batch"]


@pytest.mark.parametrize(("last", "collapsed"), [(2.1, True), (1.75, False)])
def test_a_collapse_is_a_loss_that_gives_back_its_gain(last, collapsed):
    trend = Trend()
    for step in range(200):
        level = 2.3 - 0.006 * step if step < 100 else 1.7 if step < 150 else last
        trend.add(step / 200, level + 0.1 * math.sin(step))
    assert (trend.collapse(2.3) is not None) == collapsed
