import itertools
import json
import logging
import sys

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file
from support.linear_problems import KINDS, STRENGTH, dataset, plain_loss, plain_minimum
from support.runs import Outcome
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from noisebatch import solve as entry_point
from noisebatch.config.command_line import run_command
from noisebatch.config.schema import SOLVER
from noisebatch.linear import solvers
from noisebatch.reporting.configurations import load_configurations
from noisebatch.reporting.table import summary_table
from noisebatch.runs.journal import Journal


@pytest.fixture
def solve(tmp_path, monkeypatch, capsys):
    """Runs the command line in a folder that has a file named after each kind of problem."""
    monkeypatch.chdir(tmp_path)
    for kind in KINDS:
        rows, y = dataset(kind)
        dump_svmlight_file(rows, y, kind, zero_based=False)
    numbers = itertools.count()

    def run(command, folder=None):
        outcome = Outcome(folder or tmp_path / f"run{next(numbers)}")
        place = "hydra.sweep.dir" if "-m" in command.split() else "hydra.run.dir"
        monkeypatch.setattr(sys, "argv", ["solve", *command.split(), f"{place}={outcome.folder}"])
        try:
            run_command(entry_point.main)
        except SystemExit as stop:
            outcome.status = stop.code
        outcome.stdout, outcome.stderr = capsys.readouterr()
        return outcome

    return run


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("options", "share", "bias"),
    [("", 0, True), (f"penalty.l1={STRENGTH} model.bias=false solver=katyusha", 1, False)],
)
def test_the_saved_coefficients_minimise_the_stated_objective(solve, kind, options, share, bias):
    run = solve(f"data.path={kind} data.test_path={kind} {options}")
    rows, y = dataset(kind)
    rows = rows[:, :-1]  # a file does not show an empty last column
    saved = np.load(run.folder / "coefficients.npz")
    coef, best = saved["coef"], plain_minimum(kind, rows, y, share, bias)
    loss, _ = plain_loss(kind, rows, y, np.vstack([coef.T, saved["intercept"]]))
    objective = loss + STRENGTH * (abs(coef).sum() if share else (coef**2).sum() / 2)
    assert objective == pytest.approx(best, abs=1e-7)
    assert run.summary["train_objective"] == pytest.approx(objective, abs=1e-12)
    assert list(saved["classes"]) == ([] if kind == "squares" else list(np.unique(y)))
    assert run.summary["converged"]
    assert run.summary[f"test_{run.summary['metric']}"] > 0.6
    assert "100%" in run.stderr
    assert str(run.folder) in run.stdout


def test_a_sweep_is_read_by_the_report_and_by_tensorboard(solve):
    sweep = solve("-m data.path=logistic solver=saga,fista progress_bar=false")
    table = summary_table(load_configurations([sweep.folder]))
    assert list(table["name"]) == ["solver=fista", "solver=saga"]
    assert (table["gap"] <= 1e-8).all()
    run = Outcome(sweep.folder / "0")
    events = EventAccumulator(str(run.folder)).Reload()
    assert [event.value for event in events.Scalars("gap")] == pytest.approx(run.column("gap"))
    assert "%" not in sweep.stderr


def test_stopping_short_is_said_and_the_coefficients_are_kept(solve):
    run = solve("data.path=logistic solver=gd max_iter=2")
    assert "warning: gd stopped after 2 iterations" in run.stderr
    assert not run.summary["converged"]
    assert np.load(run.folder / "coefficients.npz")["coef"].any()


def test_an_interrupted_run_keeps_its_rows(solve, monkeypatch):
    write = Journal.write

    def write_until_interrupted(journal, row):
        if row["step"] == 3:
            raise KeyboardInterrupt
        write(journal, row)

    monkeypatch.setattr(Journal, "write", write_until_interrupted)
    run = solve("data.path=logistic solver=saga")
    assert (run.status, run.column("step")) == (130, [0, 1, 2])
    assert load_configurations([run.folder])[0].runs[0].status == "interrupted"


def test_a_notice_during_the_fit_does_not_run_on_from_the_bar(solve, monkeypatch):
    monkeypatch.setattr(Journal, "write", lambda *_: logging.getLogger("noisebatch").warning("so"))
    run = solve("data.path=logistic progress_bar=true")
    assert {line for line in run.stderr.splitlines() if "warning" in line} == {"warning: so"}


def test_an_old_run_is_never_overwritten(solve):
    first = solve("data.path=logistic")
    before = json.dumps(first.summary)
    second = solve("data.path=squares", first.folder)
    assert second.status == 2
    assert "already holds a run" in second.stderr
    assert json.dumps(first.summary) == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "data.path must be set"),
        ("data.path=absent", "absent does not exist"),
        ("data.path=logistic solver=adam", "solver must be one of auto, newton"),
        ("data.path=logistic penalty.l2=-1", "penalty.l2 must be from 0"),
        ("data.path=logistic penalty.l1=1e308", "penalty.l1 must be from 0"),
        ("data.path=logistic +penalty.L1=1", "did you mean penalty.l1?"),
        ("data.path=logistic tol=abc", "tol: "),
        ("data.path=broken", "broken, line 2"),
        ("data.path=wide", "over the limit"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_folder(solve, tmp_path, command, message):
    (tmp_path / "broken").write_text("1 1:2\n0 1:x\n")
    (tmp_path / "wide").write_text("0 1:1\n1 2:1\n2 99000000:1\n")
    run = solve(command)
    assert run.status == 2
    assert message in run.stderr
    assert run.stderr.count("\n") == 1
    assert not run.folder.exists()


def test_the_command_line_offers_every_solver():
    assert SOLVER.requirement.words == f"one of {', '.join(solvers.SOLVERS)}"
