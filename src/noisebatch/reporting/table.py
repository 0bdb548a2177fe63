"""The summary table: one row per pool of runs, with means and standard deviations."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from noisebatch.formats.tables.writing import text_kept
from noisebatch.reporting.configurations import Configuration
from noisebatch.reporting.runs import Floats, Run

WINDOW = 50  # steps at each end of a run, as in the reference study


def summary_table(configurations: Sequence[Configuration]) -> pd.DataFrame:
    """Each number is a mean over seeds, followed by its sample standard deviation (`_std`)."""
    pools = [(each.name, pool) for each in configurations for pool in each.pools]
    labels = pd.DataFrame([_labels(name, pool) for name, pool in pools])
    per_run = pd.DataFrame(
        [_measures(run) for _, pool in pools for run in pool],
        index=[row for row, (_, pool) in enumerate(pools) for _ in pool],
        dtype=float,
    )
    by_pool = per_run.groupby(level=0)
    numbers = by_pool.mean().join(by_pool.std().add_suffix("_std"))
    paired = [name + suffix for name in per_run.columns for suffix in ("", "_std")]
    first, last = ["name", "status", "seeds"], ["seed", "reason", "folders"]
    return labels.join(numbers)[first + paired + last]


def as_csv(table: pd.DataFrame) -> str:
    return text_kept(table).to_csv(index=False)


def _labels(name: str, pool: list[Run]) -> dict[str, str | int]:
    seeds = [str(run.config.get("seed", "")) for run in pool]
    return {
        "name": name,
        "status": pool[0].status,
        "seeds": len(set(seeds)),
        "seed": " ".join(seeds),
        "reason": pool[0].summary.get("reason") or "",
        "folders": "; ".join(str(run.path) for run in pool),
    }


def _measures(run: Run) -> dict[str, float]:
    # An unfinished run's summary can lag its metrics.csv.
    reported = run.summary if run.finished else {}

    def final(column: str, summary_key: str | None = None) -> float:
        value = reported.get(summary_key or column)
        return _last(run.column(column)) if value is None else float(value)

    measures = {
        "steps": _last(run.column("step"), default=0),
        "samples": _last(run.column("samples"), default=0),
        "grad_evals": _last(run.column("grad_evals"), default=0),
        "seconds": final("seconds", "train_seconds"),
        "mean_loss": _mean(run.column("loss")),
        "mean_batch_size": _mean(run.column("batch_size")),
        **{name: final(name) for name in ("noise_scale", "train_objective", "gap")},
    }
    low, high = reported.get("recommended_range") or (None, None)
    advice = reported | {"recommended_low": low, "recommended_high": high}
    recommended = [f"recommended_{part}" for part in ("batch", "low", "high", "lr")]
    for key in ("median_noise_scale", *recommended):
        measures[key] = advice.get(key) or np.nan
    for column in ("batch_size", "grad_variance", "snr"):
        measures[f"{column}_first_{WINDOW}"] = _mean(run.column(column)[:WINDOW])
        measures[f"{column}_last_{WINDOW}"] = _mean(run.column(column)[-WINDOW:])
    for score in filter(None, ("loss", run.metric)):
        measures[f"final_{score}"] = _last(run.column(score))
        measures[f"val_{score}"] = final(f"val_{score}")
        measures[f"test_{score}"] = final(f"test_{score}")
    return measures


def _last(values: Floats, default: float = np.nan) -> float:
    measured = values[~np.isnan(values)]
    return float(measured[-1]) if measured.size else default


def _mean(values: Floats) -> float:
    measured = values[~np.isnan(values)]
    return float(measured.mean()) if measured.size else np.nan
