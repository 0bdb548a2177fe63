"""`controller=auto` against tuned fixed batches and a plain ramp, on four tasks.

    python benchmarks/controllers.py OUT [--cifar10 FOLDER] [--fashion FOLDER] [--tasks NAME ...]

Rates and the best cell are chosen on validation data, with seed 0. Scores are means over three
seeds on test data; steps and times are medians. Runs that are already in OUT are kept.
Every run has one thread, and the seeds take turns, so that all meet the same machine.
"""

import argparse
import csv
import math
from pathlib import Path

import numpy as np
from harness.tasks import BATCHES, UNMEASURED, fixed, tasks
from matplotlib.figure import Figure

from noisebatch.control import VarianceController

SEEDS = (0, 1, 2)
RAMP_DOUBLINGS = 4
TUNED_ON = ("mlp", "cnn")


class Ramp(VarianceController):
    """Doubles the batch every C examples, whatever the noise."""

    @property
    def bounds(self):
        return self.batch_size, self.batch_size * 2**RAMP_DOUBLINGS

    def start(self):
        return super().start() | {"examples": 0}

    def update(self, state, seen):
        return state | {"examples": state["examples"] + self.size(state)}

    def size(self, state):
        return self.micro_batch * round(
            self.batch_size * 2 ** (state["examples"] / self.C) / self.micro_batch
        )


def contenders(task, out):
    """Each one's settings, and the name of the cell that does best on validation data."""
    rates = {batch: task.best_rate(out, batch) for batch in BATCHES}
    found = {f"fixed {batch}": fixed(batch, rate) for batch, rate in rates.items()}
    best = max(BATCHES, key=lambda batch: task.score(task.cell(out, batch, rates[batch]), "val"))
    start = (f"controller.batch_size={BATCHES[0]}", f"optimizer.lr={rates[BATCHES[0]]}")
    found["ramp"] = (
        *start,
        "controller._target_=controllers.Ramp",
        f"controller.C={task.examples / RAMP_DOUBLINGS}",
        "controller.coupling=sqrt",
        UNMEASURED,
    )
    found["auto"] = ("controller=auto", *start)
    found["auto, fewest steps"] = (*found["auto"], "controller.goal=steps")
    return found, f"fixed {best}"


def compare(task, out):
    found, best = contenders(task, out)
    runs = {}
    for seed in SEEDS:
        for name in list(found):
            folder = (
                out / task.name / "final" / f"{name.replace(', ', '_').replace(' ', '_')}_{seed}"
            )
            summary = task.run(folder, *found[name], f"seed={seed}", "evaluation.times=20")
            runs.setdefault(name, []).append((summary, folder))
            if name == "auto" and seed == 0:
                advice = summary
        if task.name not in TUNED_ON:
            folder = out / task.name / "final" / f"recommended_{seed}"
            settings = fixed(advice["recommended_batch"], advice["recommended_lr"])
            summary = task.run(folder, *settings, f"seed={seed}", "evaluation.times=20")
            runs.setdefault("recommended", []).append((summary, folder))
    return runs, best, advice


def curve(folder):
    with (folder / "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["val_loss"]]
    return {
        key: np.array([float(row[key]) for row in rows])
        for key in ("step", "seconds", "val_loss", "val_accuracy")
    }


def seconds_to(target, folder):
    points = curve(folder)
    losses = np.minimum.accumulate(points["val_loss"])
    return np.interp(-target, -losses, points["seconds"]) if losses[-1] <= target else math.inf


def print_table(task, runs, best, advice):
    # Every seed of the best cell reaches this, with 5% to spare.
    target = 1.05 * max(summary["val_loss"] for summary, _ in runs[best])
    print(f"\n{task.name}: the best cell is {best}, and the target loss {target:.3f}")
    print({key: advice[key] for key in advice if key.startswith(("recomm", "median", "step_"))})
    print(f"| Run | Test {'loss' if task.by_loss else 'accuracy'} | Steps | Seconds | To target |")
    print("|---" * 5 + "|")
    for name, seeds in runs.items():
        if not all(summary for summary, _ in seeds):
            print(f"| {name} | diverged | | | |")
            continue
        scores = [
            abs(task.score(summary, "test")) * (1 if task.by_loss else 100) for summary, _ in seeds
        ]
        steps, seconds = (
            np.median([s[key] for s, _ in seeds]) for key in ("steps", "train_seconds")
        )
        reach = np.median([seconds_to(target, folder) for _, folder in seeds])
        digits = 3 if task.by_loss else 2
        print(
            f"| {name} | {np.mean(scores):.{digits}f} ± {np.std(scores, ddof=1):.{digits}f} "
            f"| {steps:,.0f} | {seconds:.1f} | {'never' if math.isinf(reach) else f'{reach:.1f}'} |"
        )


def draw(results, path):
    figure = Figure(figsize=(3.4 * len(results), 6), layout="constrained")
    columns = figure.subplots(2, len(results), squeeze=False).T
    for panels, (task, runs) in zip(columns, results.items(), strict=True):
        score = "val_loss" if task.by_loss else "val_accuracy"
        for axes, x in zip(panels, ("seconds", "step"), strict=True):
            for index, (name, seeds) in enumerate(runs.items()):
                if name != "recommended":
                    curves = [curve(folder) for summary, folder in seeds if summary]
                    means = (np.mean([each[key] for each in curves], axis=0) for key in (x, score))
                    look = {"linewidth": 2.2} if "auto" in name else {"linewidth": 1}
                    axes.plot(
                        *means,
                        label=name,
                        color=["#9ecae1", "#4292c6", "#08519c", "k", "C2", "C3", "C1"][index],
                        **look,
                    )
            axes.set(
                xlabel=f"{x.removesuffix('s').capitalize()}s",
                xscale="log" if x == "step" else "linear",
            )
            axes.set_ylabel(score.replace("val_", "Validation "))
            axes.grid(alpha=0.25)
        panels[0].set_title(task.name)
    figure.legend(
        *columns[0][0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=7,
        frameon=False,
    )
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--cifar10")
    parser.add_argument("--fashion")
    parser.add_argument("--tasks", nargs="+")
    args, results = parser.parse_args(), {}
    for task in tasks(args.out.absolute(), args.cifar10, args.fashion):
        if not args.tasks or task.name in args.tasks:
            results[task], best, advice = compare(task, args.out.absolute())
            print_table(task, results[task], best, advice)
    draw(results, args.out / "controllers.png")


if __name__ == "__main__":
    main()
