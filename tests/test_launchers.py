"""Sweeps under Hydra's joblib and submitit launchers."""

import os
import subprocess
import sys

import joblib
import pytest
from conftest import Outcome

SWEEP = (
    "-m data=custom data._target_=own.Plane data.workers=1 model=mlp model.widths=[8] device=cpu "
    "budget.steps=30"
)


@pytest.mark.parametrize(
    "launcher", ["joblib hydra.launcher.n_jobs=2", "submitit_local"], ids=["joblib", "submitit"]
)
def test_a_diverged_job_does_not_lose_the_others(train, tmp_path, launcher):
    words = (
        f"{SWEEP} optimizer.lr=5,0.01 hydra/launcher={launcher} hydra.sweep.dir={tmp_path}/sweep"
    )
    process = subprocess.run(
        [sys.executable, "-m", "noisebatch.train", *words.split()],
        env={name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 1
    assert "diverged" in process.stderr
    assert "Traceback" not in process.stderr
    diverged, healthy = (Outcome(tmp_path / "sweep" / job) for job in "01")
    assert diverged.summary["status"] == "diverged"
    alone = train(f"{SWEEP.removeprefix('-m')} optimizer.lr=0.01")
    assert healthy.summary["val_loss"] == pytest.approx(alone.summary["val_loss"], rel=1e-4)
    if "joblib" in launcher:
        assert healthy.summary["threads"] <= max(joblib.cpu_count() // 2, 1)
