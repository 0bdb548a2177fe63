"""Nothing is lost: signals, kills, divergence and reused folders."""

import os
import signal
import subprocess
import sys

import pytest
import torch
from filelock import FileLock
from support.runs import Outcome
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

COMMON = "loss._target_=own.SignallingLoss budget.steps=40 checkpoint.every_steps=7 controller.C=16"
COMMON += " default_lr=usual"
DIGITS = (
    f"{COMMON} +loss.classify=true model.widths=[4] model.dropout=0.2 data.crop=1 data.flip=true "
    "optimizer=adamw schedule=cosine"
)
STREAMED = (
    f"{COMMON} data=custom data._target_=own.Plane +data.jitter=0.1 data.workers=2 model=custom "
    "model._target_=own.Net +model.batch_norm=true +model.dropout=0.1"
)
ENDLESS = (
    f"{COMMON} +loss.classify=true data=custom data._target_=own.Endless model=mlp model.widths=[4]"
)


def resume(train, run, **options):
    return train(f"resume={run.folder}", folder=run.folder, **options)


@pytest.fixture
def interrupt(train, monkeypatch):
    def run(command, name="SIGTERM"):
        with monkeypatch.context() as patch:
            patch.setenv("SEND", f"{name}:35")
            return train(command, fails=True)

    return run


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR2"])
@pytest.mark.parametrize(
    "command", [DIGITS, STREAMED, ENDLESS], ids=["digits", "streamed", "endless"]
)
def test_a_signal_stops_between_steps_and_resume_is_exact(train, interrupt, command, name):
    stopped = interrupt(command, name)
    assert stopped.status == 128 + signal.Signals[name]
    assert name in stopped.stderr
    assert f"resume={stopped.folder}" in stopped.stderr
    assert stopped.summary["status"] == "interrupted"
    checkpoint = torch.load(stopped.folder / "checkpoints/last.ckpt", weights_only=True)
    assert 0 < checkpoint["spent"]["steps"] == len(stopped.rows) < 40
    resume(train, stopped).assert_same_run_as(train(command))


def test_resume_after_kill_9_is_exact(train, tmp_path):
    killed = Outcome(tmp_path / "killed")
    command = [sys.executable, "-m", "noisebatch.train", *DIGITS.split(), "device=cpu"]
    process = subprocess.run(
        [*command, f"hydra.run.dir={killed.folder}"],
        env=os.environ | {"SEND": "SIGKILL:36"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == -signal.SIGKILL
    assert "Finished" not in process.stdout
    assert all("steps" in line for line in process.stderr.splitlines() if line), "only the bar"
    assert killed.summary["status"] == "interrupted"
    assert len(killed.rows) > killed.summary["steps"] > 0
    with (killed.folder / "metrics.csv").open("a") as file:
        file.write("99,12")
    resume(train, killed).assert_same_run_as(train(DIGITS))
    events = EventAccumulator(str(killed.folder)).Reload()
    assert [event.step for event in events.Scalars("by_examples/loss")] == killed.column("samples")


def test_resuming_a_finished_run_changes_nothing(train):
    run = train(DIGITS)
    table = (run.folder / "metrics.csv").read_bytes()
    resume(train, run).assert_same_run_as(train(DIGITS))
    assert (run.folder / "metrics.csv").read_bytes() == table


def test_a_diverged_run_fails_and_keeps_a_good_checkpoint(train):
    plane = (
        "data=custom data._target_=own.Plane model=mlp model.widths=[8] checkpoint.every_steps=1"
    )
    sweep = train(f"-m {plane} optimizer.lr=5,0.01 budget.steps=50", fails=True)
    assert sweep.status == 1
    assert "diverged" in sweep.stderr
    diverged, healthy = (Outcome(sweep.folder / job) for job in "01")
    assert (diverged.summary["status"], healthy.summary["status"]) == ("diverged", "finished")
    checkpoint = torch.load(diverged.folder / "checkpoints/last.ckpt", weights_only=True)
    assert max(weight.abs().max() for weight in checkpoint["state_dict"].values()) < 1e6
    assert not (diverged.folder / "model.pt").exists()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_refusals_leave_a_run_as_it_was(train, interrupt, monkeypatch):
    run = interrupt(STREAMED)
    before = contents(run.folder)
    assert "already holds a run" in train("seed=1", folder=run.folder, fails=True).stderr
    assert "drop seed=1" in train(f"resume={run.folder} seed=1", fails=True).stderr
    with FileLock(run.folder / ".lock"):
        assert "in use" in resume(train, run, fails=True).stderr
    with monkeypatch.context() as patch:
        patch.setattr("own.Plane.__len__", lambda self: 300)
        assert "data has changed" in resume(train, run, fails=True).stderr
    assert contents(run.folder) == before

    checkpoint = run.folder / "checkpoints/last.ckpt"
    whole = before[checkpoint]
    weights = next(iter(torch.load(checkpoint)["state_dict"].values())).numpy().tobytes()
    for damaged in (whole[:500], whole.replace(weights, bytes(len(weights)))):
        checkpoint.write_bytes(damaged)
        assert f"{checkpoint} is missing or damaged" in resume(train, run, fails=True).stderr
    checkpoint.unlink()
    assert str(checkpoint) in resume(train, run, fails=True).stderr
    assert contents(run.folder) | {checkpoint: before[checkpoint]} == before


def test_a_failed_save_keeps_the_previous_checkpoint(train, interrupt, monkeypatch):
    run = interrupt(DIGITS)

    def fill_the_disk(content, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", fill_the_disk)
        assert "last.ckpt: [Errno 28] No space left" in resume(train, run, fails=True).stderr
    resume(train, run).assert_same_run_as(train(DIGITS))
