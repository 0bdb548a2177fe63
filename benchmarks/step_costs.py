"""The application's time for a step under other optimizers and controllers, over that of SGD.

    python benchmarks/step_costs.py [IMAGE_FOLDER]

The reference CNN on CIFAR-10, with noise measured and the batch held still. Snapshots are left
out, and so is the first use of SAGA's table; probes of the curvature are counted. Runs take turns.
A small folder, such as CIFAR-10's test images, keeps snapshots short.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import pandas as pd
from harness.application import cifar10_settings, run

BATCHES = (64, 256)
ROUNDS, STEPS = 3, 26
COMMON = "device=cpu optimizer.lr=0.001 data.val_fraction=0 data.test_fraction=0 evaluation.times=1"
CHOICES = (
    "optimizer=sgd",
    "optimizer=svrg",
    "optimizer=saga",
    "optimizer=sam",
    "controller=curvature",
)


def step_seconds(path, batch, choice):
    sizes = [f"controller.{key}={batch}" for key in ("batch_size", "min_batch", "max_batch")]
    with tempfile.TemporaryDirectory() as folder:
        run(
            *cifar10_settings(path),
            "default_lr=usual",
            *COMMON.split(),
            *sizes,
            choice,
            f"budget.steps={STEPS}",
            folder=folder,
        )
        steps = pd.read_csv(Path(folder) / "metrics.csv")[["seconds", "grad_evals"]].diff().dropna()
    return steps[steps.grad_evals <= 3 * batch].seconds.mean()


def main(path=None):
    print(f"| Batch | SGD, ms | {' | '.join(CHOICES[1:])} |")
    print("|---" * (len(CHOICES) + 1) + "|")
    for batch in BATCHES:
        rounds = [[step_seconds(path, batch, choice) for choice in CHOICES] for _ in range(ROUNDS)]
        base, *others = map(statistics.median, zip(*rounds, strict=True))
        ratios = " | ".join(f"{seconds / base:.2f}" for seconds in others)
        print(f"| {batch} | {1e3 * base:.0f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
