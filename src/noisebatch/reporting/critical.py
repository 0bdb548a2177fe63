"""The critical batch, fitted to a sweep over fixed batches."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from noisebatch.reporting.configurations import Configuration
from noisebatch.reporting.runs import Floats, Run

FEWEST_BATCHES = 3
FREE = ("controller.batch_size", "optimizer.lr", "budget")  # these may differ within a sweep
SMOOTHED_FRACTION = 0.05  # of a run, where the training loss stands in for a validation loss
REACH = 30  # the fit looks this far beyond the batches that were run


@dataclass(frozen=True)
class CriticalBatch:
    """steps(B) = fewest_steps · (1 + batch / B), fitted to the steps that reach `target`."""

    column: str
    target: float
    sizes: Floats
    steps: Floats
    batch: float
    fewest_steps: float
    noise_scale: float

    def __str__(self) -> str:
        size = f"{self.batch:,.0f}"
        if self.batch > self.sizes.max():
            size = f"above {self.sizes.max():,.0f}, the largest that was run"
        if self.batch < self.sizes.min():
            size = f"below {self.sizes.min():,.0f}, the smallest that was run"
        noise = "not measured" if math.isnan(self.noise_scale) else f"{self.noise_scale:,.0f}"
        return (
            f"Critical batch for a {self.column} of {self.target:.3g}: {size}. "
            f"Noise scale on the way there: {noise}."
        )


def fit_critical_batch(configurations: Sequence[Configuration]) -> CriticalBatch | None:
    """The target is the lowest loss that every batch reaches. Each batch keeps its best rate."""
    sweep = _largest_sweep(configurations)
    if len(sweep) < FEWEST_BATCHES:
        return None
    runs = [run for pools in sweep.values() for pool in pools for run in pool]
    validated = all(np.isfinite(run.column("val_loss")).sum() > 2 for run in runs)
    column = "val_loss" if validated else "loss"
    curves = {run: _best_so_far(run, column) for run in runs}
    target = max(
        min(max(curves[run][1][-1] for run in pool) for pool in pools) for pools in sweep.values()
    )
    reached = {run: _first_reaching(*curve, target) for run, curve in curves.items()}
    best = [
        min(pools, key=lambda pool: sum(map(reached.__getitem__, pool))) for pools in sweep.values()
    ]
    sizes = np.array(list(sweep), float)
    steps = np.array([np.mean([reached[run] for run in pool]) for pool in best])

    candidates = np.geomspace(sizes.min() / REACH, sizes.max() * REACH, 2000)
    logs = np.log(steps) - np.log1p(candidates[:, None] / sizes)
    fit = logs.var(axis=1).argmin()
    scales = [_noise_scale(run, reached[run]) for pool in best for run in pool]
    known = [scale for scale in scales if not math.isnan(scale)]
    noise_scale = float(np.median(known)) if known else math.nan
    fewest = math.exp(logs[fit].mean())
    return CriticalBatch(column, target, sizes, steps, candidates[fit], fewest, noise_scale)


def _largest_sweep(configurations: Sequence[Configuration]) -> dict[int, list[list[Run]]]:
    """By batch size, the finished runs of each configuration."""
    sweeps: dict[object, dict[int, list[list[Run]]]] = defaultdict(lambda: defaultdict(list))
    for each in configurations:
        finished = [run for run in each.runs if run.finished and run.column("loss").size]
        if finished and each.settings.get("controller") == "fixed":
            shared = frozenset(item for item in each.settings.items() if item[0] not in FREE)
            sweeps[shared][int(finished[0].column("batch_size")[0])].append(finished)
    return max(sweeps.values(), key=len, default={})


def _best_so_far(run: Run, column: str) -> tuple[Floats, Floats]:
    """It starts from the first step's training loss, which is that of the untrained model."""
    points = np.stack([run.column("step"), run.column(column)])
    points = points[:, np.isfinite(points[1])]
    if column == "loss":
        width = math.ceil(SMOOTHED_FRACTION * points.shape[1])
        sums = np.cumsum(np.pad(points, ((0, 0), (1, 0))), axis=1)
        points = (sums[:, width:] - sums[:, :-width]) / width
    return np.append(1, points[0]), np.minimum.accumulate(
        np.append(run.column("loss")[0], points[1])
    )


def _first_reaching(steps: Floats, losses: Floats, target: float) -> float:
    if losses[-1] > target:
        return math.inf
    first = int(np.argmax(losses <= target))
    around = [first, max(first - 1, 0)]
    return float(np.interp(target, losses[around], steps[around]))


def _noise_scale(run: Run, until: float) -> float:
    scales = run.column("noise_scale")[: math.ceil(until)]
    scales = scales[~np.isnan(scales)]
    return float(np.median(scales)) if scales.size > 1 else math.nan


def draw_critical_batch(fit: CriticalBatch) -> Figure:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    marks = {"critical batch": (fit.batch, "C0"), "noise scale": (fit.noise_scale, "C1")}
    marks = {name: mark for name, mark in marks.items() if 0 < mark[0] < math.inf}
    shown = [*fit.sizes, *(size for size, _ in marks.values())]
    sizes = np.geomspace(min(shown) / 1.5, max(shown) * 1.5)
    axes.loglog(fit.sizes, fit.steps, "ko", label="measured, at the best rate")
    axes.loglog(sizes, fit.fewest_steps * (1 + fit.batch / sizes), "C0", label="fit")
    for name, (size, colour) in marks.items():
        axes.axvline(size, color=colour, linestyle="--", label=f"{name}: {size:,.0f}")
    axes.set(xlabel="Batch size", ylabel=f"Steps to a {fit.column} of {fit.target:.3g}")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure
