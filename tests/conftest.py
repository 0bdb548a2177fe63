import contextlib
import csv
import io
import itertools
import os
import sys
from pathlib import Path

# Tests run side by side, and their models are tiny. Subprocesses inherit both settings.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONPATH"] = str(Path(__file__).parent / "user")

import pytest

pytest.register_assert_rewrite("support")

import torch
from hypothesis import settings
from support.runs import Outcome

from noisebatch import predict as predictor
from noisebatch import train as entry_point
from noisebatch.config.command_line import run_command

torch.set_num_threads(1)  # the filter of warnings has imported torch before this file
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--all-combinations", action="store_true", help="cross the groups in full")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")


GPUS = ["as on a GPU", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(params=["cpu", *GPUS])
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # ten bits cannot match 1e-4
    if request.param == "as on a GPU":
        monkeypatch.setattr("noisebatch.tensors.device.HOSTS", set())
    return "cuda" if request.param == "cuda" else "cpu"


accelerator = pytest.fixture(device.__wrapped__, params=GPUS, name="accelerator")


@pytest.fixture
def small_blocks(monkeypatch):
    """Tiny layers take the ways that are meant for large ones."""
    monkeypatch.setattr("noisebatch.noise.shares.BLOCK_ELEMENTS", 100)
    monkeypatch.setattr("noisebatch.noise.shares.ACCELERATOR_BLOCKS", 1)
    for name in ("TINY", "SMALL_ON_ACCELERATORS"):
        monkeypatch.setattr(f"noisebatch.tensors.norms.{name}", 4)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def accelerate_forgotten():
    """It keeps its device and its precision for the whole process."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs the command line in this process. Unless `fails`, the run must succeed."""
    monkeypatch.chdir(tmp_path)
    numbers = itertools.count()

    def run(command="", *more, folder=None, fails=False):
        folder = folder or tmp_path / f"run{next(numbers)}"
        words = [*command.split(), *more]
        place = "hydra.sweep.dir" if "-m" in words else "hydra.run.dir"
        if not command.startswith("resume="):
            words += [f"{place}={folder}", "progress_bar=false", "device=cpu"]
            words = words[:-1] if "device=" in command else words
        monkeypatch.setattr(sys, "argv", ["train", *words])
        stdout, stderr, status = io.StringIO(), io.StringIO(), 0
        with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            try:
                run_command(entry_point.main)
            except SystemExit as stop:
                status = stop.code
        assert bool(status) == fails, stderr.getvalue()
        return Outcome(folder, status, stdout.getvalue(), stderr.getvalue())

    return run


@pytest.fixture
def predict(capfd):
    """Runs `noisebatch.predict` in this process. Gives its rows or, if it `fails`, its message."""

    def run(*words, fails=False):
        capfd.readouterr()
        status, (out, error) = predictor.main(list(map(str, words))), capfd.readouterr()
        assert status == 2 * fails, error
        assert error.count("\n") == 1 or not fails
        return error if fails else list(csv.DictReader(io.StringIO(out, newline="")))

    return run
