"""Sweeps under Hydra's joblib and submitit launchers."""

import os
import subprocess
import sys
import time

import joblib
import psutil
import pytest
from support.runs import Outcome

SWEEP = (
    "-m default_lr=usual "
    "data=custom data._target_=own.Plane data.workers=1 model=mlp model.widths=[8] device=cpu "
    "budget.steps=30"
)
COMMAND = [sys.executable, "-m", "noisebatch.train", *SWEEP.split()]


def sweep(folder, words, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    return subprocess.run(
        [*COMMAND, *words.split(), f"hydra.sweep.dir={folder}/sweep"],
        env=inherited | variables,
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=300,
    )


@pytest.mark.parametrize(
    "launcher", ["joblib hydra.launcher.n_jobs=2", "submitit_local"], ids=["joblib", "submitit"]
)
def test_a_diverged_job_does_not_lose_the_others(train, tmp_path, launcher):
    process = sweep(tmp_path, f"optimizer.lr=5,0.01 hydra/launcher={launcher}")
    assert process.returncode == 1
    assert "diverged" in process.stderr
    assert "Traceback" not in process.stderr
    diverged, healthy = (Outcome(tmp_path / "sweep" / job) for job in "01")
    assert diverged.summary["status"] == "diverged"
    alone = train(f"{SWEEP.removeprefix('-m')} optimizer.lr=0.01")
    assert healthy.summary["val_loss"] == pytest.approx(alone.summary["val_loss"], rel=1e-4)
    if "joblib" in launcher:
        assert healthy.summary["threads"] <= max(joblib.cpu_count() // 2, 1)


def test_a_job_that_is_warned_of_its_time_limit_says_how_to_resume(tmp_path):
    words = "loss._target_=own.SignallingLoss hydra/launcher=submitit_local"
    process = sweep(tmp_path, words, SEND="SIGUSR2:20")
    assert process.stderr.splitlines()[-1].endswith(f"resume={tmp_path}/sweep/0")
    assert "Traceback" not in process.stderr
    assert Outcome(tmp_path / "sweep/0").summary["reason"] == "stopped by SIGUSR2"


def test_sigterm_ends_a_parallel_sweep_s_jobs(tmp_path):
    words = "budget.steps=1000000 seed=0,1 hydra/launcher=joblib hydra.launcher.n_jobs=2"
    process = psutil.Popen([*COMMAND, *words.split(), "hydra.sweep.dir=."], cwd=tmp_path)
    while process.poll() is None and not (tmp_path / "0/metrics.csv").exists():
        time.sleep(0.1)
    jobs = [job for job in process.children() if "LokyProcess" in " ".join(job.cmdline())]
    jobs += [worker for job in jobs for worker in job.children()]
    process.terminate()
    status, (_, left) = process.wait(60), psutil.wait_procs(jobs, 10)
    left = [job for job in left if job.status() != psutil.STATUS_ZOMBIE]
    for job in left:
        job.kill()
    assert len(jobs) >= 2
    assert (status, left) == (143, [])
