"""Paths mean what they meant where the command was typed."""

from pathlib import Path

import own
import pytest
import torch
from support.runs import SMALL

from noisebatch.config.arguments import quoted_where_needed
from noisebatch.reporting import write_report

OWN = f"{SMALL} data=custom data._target_=own.from_file +data.file=rows.pt budget.steps=30"
SVMLIGHT = "data=svmlight budget.steps=2"


def save_rows(path, flip=False):
    x, y = own.signs().tensors
    torch.save({("first", "none"): (x, 1 - y if flip else y)}, path)


def test_a_resume_elsewhere_reads_the_same_files_and_writes_nothing_there(train, monkeypatch):
    command = f"{OWN} loss._target_=own.SignallingLoss +loss.classify=true"
    save_rows("rows.pt")
    whole = train(command)
    with monkeypatch.context() as patch:
        patch.setenv("SEND", "SIGTERM:20")
        stopped = train(command, fails=True)
    Path("elsewhere").mkdir(), monkeypatch.chdir("elsewhere"), save_rows("rows.pt", flip=True)
    train(f"resume=../{stopped.folder.name}", folder=stopped.folder).assert_same_run_as(whole)
    assert list(Path().iterdir()) == [Path("rows.pt")]


def test_relative_paths_survive_hydras_chdir(train):
    save_rows("rows.pt"), Path("a.svm").write_text("0 1:1\n1 2:1\n")
    for command in (OWN, f"{SVMLIGHT} data.path=a.svm"):
        assert train(f"{command} hydra.job.chdir=true").summary["status"] == "finished"


def test_accents_and_brackets_need_no_quotes(train, tmp_path):
    Path("données (1).svm").write_text("0 1:1\n1 2:1\n")
    run = train(SVMLIGHT, "data.path=données (1).svm", folder=tmp_path / "größe")
    assert train(f"resume={run.folder}", folder=run.folder).summary["status"] == "finished"


@pytest.mark.parametrize(
    ("typed", "quoted"),
    [
        (["a=é,b", "c=range(1,3)"], ['a="é,b"', "c=range(1,3)"]),
        (["-m", "a=é,b"], ["-m", 'a="é","b"']),
        (["a=[Größe, Price (USD)]"], ['a=["Größe","Price (USD)"]']),
    ],
)
def test_only_what_hydra_would_refuse_is_quoted(typed, quoted):
    assert quoted_where_needed(typed) == quoted


def test_a_refused_sweep_leaves_the_earlier_one_as_it_was(train):
    sweep = train(f"-m {SMALL} budget.steps=1 seed=0,1")
    before = (record := sweep.folder / "multirun.yaml").read_bytes()
    again = train(f"-m {SMALL} budget.steps=1 seed=5,6,7", folder=sweep.folder, fails=True)
    assert "already holds a sweep" in again.stderr
    assert record.read_bytes() == before
    train(f"-m {SMALL} budget.steps=1 hydra.sweep.subdir=more", folder=sweep.folder)
    assert (sweep.folder / "multirun.1.yaml").read_bytes() == before


def test_runs_on_a_file_that_has_changed_are_not_pooled(train, tmp_path):
    for seed, value in enumerate((1, 1, 2)):
        Path("a.svm").write_text(f"0 1:{value}\n1 2:1\n")
        train(f"{SVMLIGHT} data.path=a.svm seed={seed}", folder=tmp_path / f"runs/{seed}")
    table = write_report([tmp_path / "runs"], tmp_path / "report").table
    assert sorted(table.seed) == ["0 1", "2"]
    assert all("checksum=" in name for name in table.name)
