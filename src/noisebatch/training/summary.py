"""`summary.json`, and the lines that open and close a run."""

import math
import platform
import sys
from functools import cache
from importlib.metadata import version
from typing import Any

import psutil
import torch

from noisebatch.control.base import BoundedController, ProportionalController
from noisebatch.control.recommendation import FEWEST_READINGS, Recommendation
from noisebatch.data.splits import Splits
from noisebatch.data.survey import SPLIT_WORDS
from noisebatch.formats.labels import describe_task
from noisebatch.formats.migrations import FORMAT
from noisebatch.training.callbacks.recorder import Recorder
from noisebatch.training.evaluation import Evaluator
from noisebatch.training.health.verdict import Verdict
from noisebatch.training.learner import Learner

PACKAGES = ("noisebatch", "torch", "torchvision", "lightning", "hydra-core", "numpy")
MOST_OF_THE_RUN = 0.5


def summarize(recorder: Recorder, status: str, reason: str | None = None) -> dict[str, Any]:
    spent, metric = recorder.learner.spent, recorder.learner.task.metric_name
    held_out = [f"{split}_{name}" for split in ("val", "test") for name in ("loss", metric)]
    if recorder.learner.is_linear:
        held_out.append("train_objective")
    decider = recorder.learner.resizer.decider
    figures = {name: recorder.held_out.get(name, math.nan) for name in held_out} | {
        "mean_batch_size": spent.samples / spent.steps if spent.steps else math.nan,
        "noise_scale": decider.noise_scale,
        "median_noise_scale": decider.history.median,
    }
    verdict = Verdict("diverged", reason) if status == "diverged" else recorder.verdict
    advised, pilots = _recommendation(recorder, verdict), recorder.learner.pilots or {}
    return {
        "format": FORMAT,
        "status": status,
        "reason": reason,
        "outcome": verdict and verdict.outcome,
        "outcome_reason": verdict and verdict.reason,
        "metric": metric,
        "steps": spent.steps,
        "samples": spent.samples,
        "grad_evals": spent.grad_evals,
        "train_seconds": spent.seconds,
        "final_weights": "best" if recorder.evaluator.delivers_best else "last",
        "best_step": recorder.evaluator.best.step,
        **{name: value if math.isfinite(value) else None for name, value in figures.items()},
        "recommended_batch": advised and advised.batch,
        "recommended_range": advised and [advised.low, advised.high],
        "recommended_lr": advised and advised.lr,
        "recommended_lr_from": advised and advised.lr and _source_of_rate(recorder),
        "peak_lr": _peak_rate(recorder.learner),
        "backed_off_at": recorder.fallback.returns,
        **{f"pilot_{name}": value for name, value in pilots.items()},
        **decider.costs,
        "threads": torch.get_num_threads(),
        "peak_memory": _peak_memory(),
        "versions": _versions(),
    }


def _source_of_rate(recorder: Recorder) -> str:
    return {"auto": "pilots", "budget": "budget"}.get(recorder.settings["optimizer"]["lr"], "given")


def _peak_rate(learner: Learner) -> float | None:
    """Before the gain. One that follows the budget is that of the mean batch."""
    spent = learner.spent
    if learner.rate.lr is None or not spent.steps:
        return None
    return learner.rate.peak(spent, round(spent.samples / spent.steps), 1.0, None)


def _recommendation(recorder: Recorder, verdict: Verdict | None) -> Recommendation | None:
    """A run that failed has measured only its own failure."""
    if verdict is not None and verdict.has_failed:
        return None
    return recorder.learner.resizer.decider.recommend(_peak_rate(recorder.learner))


@cache
def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}


def _peak_memory() -> int:
    """In bytes: the GPU's if one is in use, or else the process's."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def opening_lines(splits: Splits) -> list[str]:
    """What the run has read."""
    lines = describe_task(splits.reason, splits.spec.classes, splits.counts)
    lines["Examples"] = ", ".join(
        f"{'a stream for' if split.size is None else f'{split.size:,}'} {SPLIT_WORDS[name]}"
        for name, split in splits.by_name.items()
    )
    notes = [("Note", note) for note in splits.notes]
    if splits.spec.target_scale is not None:
        notes.append(
            ("Note", "the model learns standardised targets; the metric is in their own units")
        )
    return [f"{heading + ':':<13}{text}" for heading, text in (*lines.items(), *notes)]


def closing_lines(recorder: Recorder) -> list[str]:
    spent, metric = recorder.learner.spent, recorder.learner.task.metric_name
    lines = [
        f"Finished {spent.steps:,} steps and {spent.samples:,} examples in {spent.seconds:.1f} s; "
        f"mean batch {spent.samples / spent.steps:.0f}."
    ]
    if recorder.evaluator.best.step is not None:
        lines.append(f"Weights:     {_describe_weights(recorder.evaluator)}")
    if "train_objective" in recorder.held_out:
        lines.append(f"Objective:   {recorder.held_out['train_objective']:.12g}")
    for split, label in (("val", "Validation"), ("test", "Test")):
        if (loss := recorder.held_out.get(f"{split}_loss")) is not None:
            score = recorder.held_out[f"{split}_{metric}"]
            form = ",.0f" if score >= 1000 else ".4g"
            shown = format(score, ".2%" if metric == "accuracy" else form)
            lines.append(f"{label + ':':<13}{metric} {shown}, loss {loss:.4g}")
    decider = recorder.learner.resizer.decider
    lines.append(f"Noise scale: {_describe_noise(decider.noise_scale, decider.history.median)}")
    if chosen := _describe_choice(recorder):
        lines.append(f"Chosen:      {chosen}")
    if (verdict := recorder.verdict) is not None and verdict.reason:
        lines.append(f"Outcome:     {verdict.outcome.replace('_', ' ')}: {verdict.reason}.")
    if (advised := _recommendation(recorder, verdict)) is not None:
        lines.append(f"Recommended: {advised.describe(_source_of_rate(recorder) == 'given')}")
    elif verdict is not None and verdict.has_failed:
        lines.append("Recommended: nothing, since the run failed")
    else:
        lines.append(f"Recommended: nothing yet; that takes {FEWEST_READINGS} measured steps")
    if cost := decider.costs.get("step_cost"):
        repeat = f"; controller.step_cost={cost:g} repeats this run exactly"
        is_timed = "seconds" in recorder.learner.budget.limits
        lines.append(f"Step cost:   as much as {cost:g} examples{'' if is_timed else repeat}")
    lines.append(f"Folder:      {recorder.folder.path}")
    if advice := _advice(recorder):
        lines.append(f"Advice:      {advice}")
    return lines


def _describe_choice(recorder: Recorder) -> str | None:
    learner, node = recorder.learner, recorder.settings["optimizer"]
    if (source := _source_of_rate(recorder)) == "given":
        return None
    text = f"{node['name']} at lr {_peak_rate(learner):.2g}"
    if node.get("weight_decay") == "budget":
        text += f" and weight decay {learner.optimizer.param_groups[0]['weight_decay']:.2g}"
    if source == "budget":
        text += ", from the budget"
    elif pilots := learner.pilots:
        share = pilots["grad_evals"] / learner.spent.grad_evals
        text += f", by {len(pilots['losses'])} pilots that took {pilots['seconds']:.1f} s and "
        text += f"{share:.0%} as many examples as the run"
    if steps := recorder.fallback.returns:
        text += f"; the loss blew up and the rate was halved at step {', '.join(map(str, steps))}"
    return text


def _describe_weights(evaluator: Evaluator) -> str:
    best = evaluator.best
    waited = f"stopped after {best.waited} validations with no gain; " if evaluator.gave_up else ""
    if best.step == evaluator.learner.spent.steps:
        return "the figures below are of the last, which are also the best"
    if evaluator.delivers_best:
        return f"{waited}the figures below are of the best, from step {best.step:,}"
    return f"{waited}the figures below are of the last; best.pt is from step {best.step:,}"


def _describe_noise(last: float, median: float) -> str:
    def examples(count: float) -> str:
        return f"{count:,.0f} examples" if count >= 10 else f"{count:.2g} examples"

    if math.isnan(last):
        return "unknown: no batch had two micro-batches to compare"
    ending = examples(last) if math.isfinite(last) else "too large to resolve"
    return ending if math.isnan(median) else f"median {examples(median)}; at the end, {ending}"


def _advice(recorder: Recorder) -> str | None:
    controller, sizes = recorder.learner.resizer.decider.controller, recorder.sizes
    if (
        not isinstance(controller, BoundedController)
        or controller.min_batch == controller.max_batch
    ):
        return None
    at_top = sum(n for size, n in sizes.items() if size >= controller.ceiling) / sizes.total()
    at_bottom = sum(n for size, n in sizes.items() if size <= controller.min_batch) / sizes.total()
    follows_C = isinstance(controller, ProportionalController)
    changes = ["lower controller.C for smaller batches"] if follows_C else []
    if controller.max_batch != recorder.learner.data.population:
        changes.append("raise controller.max_batch")
    if at_top > MOST_OF_THE_RUN and changes:
        bound, time, change = f"upper bound ({controller.ceiling})", at_top, ", or ".join(changes)
    elif at_bottom > MOST_OF_THE_RUN:
        bound, time = f"lower bound ({controller.min_batch})", at_bottom
        change = "raise controller.C" if follows_C else "lower controller.min_batch"
        change += ". If the loss has stalled, lower optimizer.lr: a high rate does this too"
        if not controller.halves_small_batches and controller.min_batch <= controller.micro_batch:
            change = "one micro-batch reads no variance, and stays; use controller=variance"
    else:
        return None
    change = change[0].upper() + change[1:]
    return f"the batch sat at its {bound} for {time:.0%} of the steps. {change}."
