"""One run of `noisebatch.solve`: from a svmlight file to a run folder."""

import logging
import math
import sys
import warnings
from contextlib import closing
from importlib.metadata import version
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from tqdm.contrib.logging import logging_redirect_tqdm

from noisebatch.formats.files import atomic_write, write_json
from noisebatch.formats.labels import describe_task
from noisebatch.formats.migrations import FORMAT
from noisebatch.formats.svmlight import SparseData, read_svmlight
from noisebatch.linear.elastic_net import ElasticNet
from noisebatch.linear.logistic import LogisticRegression
from noisebatch.linear.solvers import Record
from noisebatch.linear.validation import check_size
from noisebatch.runs.folder import RunFolder
from noisebatch.runs.journal import Journal
from noisebatch.runs.progress import progress_bar

COLUMNS = ("step", "samples", "grad_evals", "seconds", "train_objective", "gap")
PACKAGES = ("noisebatch", "numba", "numpy", "scikit-learn")
COEFFICIENTS = "coefficients.npz"


def fit_file(settings: dict[str, Any], folder: RunFolder, overrides: list[str]) -> float:
    paths = [path for key in ("path", "test_path") if (path := settings["data"][key])]
    data = read_svmlight(paths, settings["data"]["task"], settings["data"]["check_indices"])
    examples, classes = len(data.targets[0]), len(data.classes or ())
    check_size(data.rows[0].shape, classes if classes > 2 else 1)
    l2, l1 = settings["penalty"]["l2"], settings["penalty"]["l1"]
    settings["penalty"] = {"l2": 1 / examples if l2 is l1 is None else l2 or 0.0, "l1": l1 or 0.0}
    model = _estimator(settings, data)
    folder.write_config(settings, overrides)
    print("\n".join(_opening_lines(data)), flush=True)
    with (
        closing(Journal(folder, COLUMNS, settings)) as journal,
        closing(_Progress(settings, data)) as progress,
        logging_redirect_tqdm([logging.getLogger("noisebatch")]),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", ConvergenceWarning)

        def report(record: Record) -> None:
            journal.write(_row(record))
            progress.show(record)

        model.fit(data.rows[0], data.targets[0], callback=report)
    with atomic_write(folder.path / COEFFICIENTS) as file:
        # Compressing takes longer than the fit, unless the coefficients are mostly zeros.
        mostly_zeros = np.count_nonzero(model.coef_) < model.coef_.size / 100
        (np.savez_compressed if mostly_zeros else np.savez)(
            file,
            coef=np.atleast_2d(model.coef_),
            intercept=np.atleast_1d(model.intercept_),
            classes=data.labels,
            first_index=data.first_index,
        )
    short = [str(each.message) for each in caught if each.category is ConvergenceWarning]
    summary = _summary(model, data, short[0] if short else None)
    write_json(folder.summary, summary)
    for warning in caught:
        print(f"warning: {warning.message}", file=sys.stderr)
    print("\n".join(_closing_lines(summary, model, folder)), flush=True)
    return float(summary["train_objective"])


def _estimator(settings: dict[str, Any], data: SparseData) -> Any:
    strength = sum(settings["penalty"].values())
    shared: dict[str, Any] = {name: settings[name] for name in ("solver", "tol", "max_iter")} | {
        "l1_ratio": settings["penalty"]["l1"] / strength if strength else 0,
        "fit_intercept": settings["model"]["bias"],
        "random_state": settings["seed"],
    }
    if data.classes is None:
        return ElasticNet(strength, **shared)
    return LogisticRegression(alpha=strength * len(data.targets[0]), **shared)


def _row(record: Record) -> dict[str, float]:
    # Each evaluation reads one example.
    spent = (record.iteration, record.grad_evals, record.grad_evals, record.seconds)
    return dict(zip(COLUMNS, (*spent, record.objective, record.gap), strict=True))


def _summary(model: Any, data: SparseData, shortfall: str | None) -> dict[str, Any]:
    last, metric = _row(model.history_[-1]), "accuracy" if data.classes else "r2"
    scores = map(model.score, data.rows, data.targets, strict=True)
    return {
        "format": FORMAT,
        "status": "finished",
        "converged": shortfall is None,
        "reason": shortfall,
        "metric": metric,
        "data_checksum": data.checksum,
        "steps": last.pop("step"),
        "train_seconds": last.pop("seconds"),
        **last,
        **{
            f"{split}_{metric}": float(score) if math.isfinite(score) else None
            for split, score in zip(("train", "test"), scores, strict=False)
        },
        "versions": {name: version(name) for name in PACKAGES},
    }


def _opening_lines(data: SparseData) -> list[str]:
    counts = np.bincount(data.targets[0]).tolist() if data.classes else None
    sizes = zip(data.targets, ("training", "test"), strict=False)
    lines = describe_task(data.reason, data.classes, counts)
    lines["Examples"] = ", ".join(f"{len(targets):,} {name}" for targets, name in sizes)
    return [f"{heading + ':':<14}{text}" for heading, text in lines.items()]


def _closing_lines(summary: dict[str, Any], model: Any, folder: RunFolder) -> list[str]:
    lines = [
        f"{'Converged' if summary['converged'] else 'Stopped short'} after {summary['steps']:,} "
        f"iterations and {summary['train_seconds']:.3g} s.",
        f"Objective:    {summary['train_objective']:.12g}, gap {summary['gap']:.2g}",
        f"Coefficients: {np.count_nonzero(model.coef_):,} of {model.coef_.size:,} are not zero",
    ]
    for split, label in (("train", "Training:"), ("test", "Test:")):
        if (score := summary.get(f"{split}_{summary['metric']}")) is not None:
            shown = f"R² {score:.4f}" if summary["metric"] == "r2" else f"accuracy {score:.2%}"
            lines.append(f"{label:<14}{shown}")
    return [*lines, f"Folder:       {folder.path}"]


class _Progress:
    """A bar over the digits by which the gap must fall, or the iterations if they run out first."""

    def __init__(self, settings: dict[str, Any], data: SparseData) -> None:
        targets = data.targets[0]
        spread = np.var(targets) if settings["model"]["bias"] else np.mean(targets**2)
        self._goal = settings["tol"] * (1.0 if data.classes else float(spread))
        self._max_iter, self._first = settings["max_iter"], 0.0
        hidden = not settings["progress_bar"]
        self._bar = progress_bar("{desc}", desc="starting", dynamic_ncols=True, disable=hidden)

    def show(self, record: Record) -> None:
        self._first, done = max(self._first, record.gap), 1.0
        if record.gap > self._goal > 0:
            digits = math.log(self._first / record.gap) / math.log(self._first / self._goal)
            done = max(digits, record.iteration / self._max_iter)
        text = f"iteration {record.iteration}, gap {record.gap:.1e}"
        self._bar.set_description_str(text, refresh=False)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        self._bar.close()
