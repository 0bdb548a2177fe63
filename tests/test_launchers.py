"""Sweeps under Hydra's joblib and submitit launchers."""

import os
import subprocess
import sys
import time

import joblib
import psutil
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


def test_sigterm_ends_a_parallel_sweep_s_jobs(tmp_path):
    words = f"{SWEEP} budget.steps=1000000 seed=0,1 hydra/launcher=joblib hydra.launcher.n_jobs=2"
    command = [sys.executable, "-m", "noisebatch.train", *words.split(), "hydra.sweep.dir=."]
    sweep = psutil.Popen([*command, "data.workers=0"], cwd=tmp_path)
    while sweep.poll() is None and not (tmp_path / "0/metrics.csv").exists():
        time.sleep(0.1)
    jobs = [job for job in sweep.children() if "LokyProcess" in " ".join(job.cmdline())]
    sweep.terminate()
    status, (_, left) = sweep.wait(60), psutil.wait_procs(jobs, 10)
    for job in left:
        job.kill()
    assert (status, len(jobs), left) == (143, 2, [])
