"""How much of `experiment=efficient` is the schedule, and how much the controller.

    python benchmarks/efficient.py OUT [IMAGE_FOLDER]

The reference CNN on CIFAR-10, two seeds, test accuracy. `make study` gives the figure to beat.
"""

import sys
from pathlib import Path

from harness.application import cifar10_settings
from harness.tasks import UNMEASURED, Task, mean_and_spread

FIXED = f"experiment=efficient controller=fixed {UNMEASURED}"
CONSTANT = "schedule=constant"
RUNS = {
    "`experiment=efficient`": "experiment=efficient",
    "Without the controller": FIXED,
    "Without the schedule": f"experiment=efficient {CONSTANT}",
    "Without either": f"{FIXED} {CONSTANT}",
}


def main(out, path=None):
    task = Task("cnn", (*cifar10_settings(path), "evaluation.times=1"), 0)
    print("| Run | Examples | Steps | Test accuracy, % |\n|---|---|---|---|")
    for index, (name, settings) in enumerate(RUNS.items()):
        folders = (Path(out).absolute() / f"{index}_{seed}" for seed in range(2))
        runs = [task.run(f, *settings.split(), f"seed={seed}") for seed, f in enumerate(folders)]
        steps = sum(run["steps"] for run in runs) / len(runs)
        accuracy = mean_and_spread(runs, "test_accuracy")
        print(f"| {name} | {runs[0]['samples']:,} | {steps:,.0f} | {accuracy} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
