"""Run folders that earlier versions wrote. Never regenerate them: a new format adds its own."""

import shutil
from pathlib import Path

import pytest
import torch
from conftest import Outcome

import noisebatch
from noisebatch.reporting import write_report

FORMATS = sorted((Path(__file__).parent / "stored").iterdir())


@pytest.mark.parametrize("stored", FORMATS, ids=lambda path: path.name)
def test_they_resume_load_and_report(stored, train, tmp_path):
    runs = shutil.copytree(stored, tmp_path / "runs")
    statuses = write_report([runs], tmp_path / "report").table.status
    assert sorted(statuses) == ["finished", "finished", "interrupted"]
    finished = Outcome(runs / "finished")
    resumed = train(f"resume={runs / 'interrupted'}", folder=runs / "interrupted")
    assert resumed.column("batch_size") == finished.column("batch_size")
    assert resumed.column("loss") == pytest.approx(finished.column("loss"), rel=1e-6)
    loaded = noisebatch.load_model(finished.folder).network.state_dict()
    torch.testing.assert_close(loaded, resumed.weights, rtol=1e-6, atol=1e-8)


def test_a_solved_run_is_not_taken_for_a_training_run(train, tmp_path):
    solved = shutil.copytree(FORMATS[0] / "solved", tmp_path / "solved")
    assert "coefficients.npz" in train(f"resume={solved}", fails=True).stderr
    with pytest.raises(ValueError, match=r"coefficients\.npz"):
        noisebatch.load_model(solved)
