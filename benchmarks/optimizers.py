"""SGD, AdamW, SAM, SVRG and SAGA on Fashion-MNIST, at equal gradient evaluations.

    python benchmarks/optimizers.py OUT [FASHION_FOLDER]

An MLP, batch 128, warm-up and linear decay. Each rate is tuned on validation data with seed 0.
"""

import sys
from pathlib import Path

from harness.tasks import Task, fashion_settings, fixed, mean_and_spread, tuned_rate

SETTINGS = "model=mlp model.widths=[128,128] budget.grad_evals=324000 evaluation.times=1"
CONTENDERS = {
    "SGD": (0.1, "optimizer=sgd"),
    "AdamW": (0.004, "optimizer=adamw"),
    "SAM": (0.1, "optimizer=sam"),
    "SVRG": (0.05, "optimizer=svrg"),
    "α-SVRG, 0.5 → 0": (0.1, "optimizer=svrg optimizer.alpha=0.5 optimizer.final_alpha=0"),
    "SAGA": (0.05, "optimizer=saga"),
}


def row(task, out):
    def run(rate, seed=0):
        return task.run(out / f"{rate:g}_{seed}", *fixed(128, rate), f"seed={seed}")

    rate = tuned_rate(task.rate, lambda rate: task.score(run(rate), "val"))
    runs = [run(rate, seed) for seed in range(3)]
    accuracy = mean_and_spread(runs, "test_accuracy")
    return f"| {task.name} | {rate:g} | {runs[0]['steps']:,} | {accuracy} |"


def main(out, path=None):
    print("| Optimizer | Best rate | Steps | Test accuracy, % |\n|---|---|---|---|")
    for index, (name, (rate, choice)) in enumerate(CONTENDERS.items()):
        task = Task(name, (*fashion_settings(path), *f"{SETTINGS} {choice}".split()), rate)
        print(row(task, Path(out).absolute() / str(index)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
