"""Kill one run at 20 random moments, half of them during a checkpoint, and resume it each time.

    python benchmarks/kills.py

It must end with the weights and the `metrics.csv` of a run that was left alone.
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch
from harness.application import run

from noisebatch.runs.folder import RunFolder

KILLS = 20
SETTINGS = [
    *("model=resnet", "model.widths=[8,16]", "optimizer=svrg", "data.crop=1", "schedule=cosine"),
    *("controller=kalman", "controller.C=8", "device=cpu", "device.threads=1"),
    *("budget.steps=1200", "checkpoint.every_steps=5"),
]


def outcome(folder):
    return pd.read_csv(folder.metrics, dtype=str).drop(columns="seconds"), torch.load(
        folder.weights
    )


def main(work):
    killed, whole = RunFolder(work / "killed"), RunFolder(work / "whole")
    partial = killed.checkpoint.with_name("last.ckpt.partial")
    program, chance = [sys.executable, "-m", "noisebatch.train"], random.Random(0)
    words, in_checkpoint = [*SETTINGS, "progress_bar=false", f"hydra.run.dir={killed.path}"], 0
    for kill in range(KILLS):
        started, process = time.time(), subprocess.Popen([*program, *words], cwd=work)
        while process.poll() is None and not (
            killed.metrics.exists() and killed.metrics.stat().st_mtime > started
        ):
            time.sleep(0.002)
        time.sleep(chance.uniform(0, 0.5))
        while kill % 2 and process.poll() is None and not partial.exists():
            pass
        process.kill()
        assert process.wait() < 0, "the run ended before it was killed"
        in_checkpoint += partial.exists()
        words = [f"resume={killed.path}"]
    subprocess.run([*program, *words], cwd=work, check=True)
    run(*SETTINGS, folder=whole.path)
    (rows, weights), (expected_rows, expected_weights) = outcome(killed), outcome(whole)
    pd.testing.assert_frame_equal(rows, expected_rows)
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    print(f"Identical after {KILLS} kills, {in_checkpoint} of which left half a checkpoint")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
