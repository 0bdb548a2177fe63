"""The summary table as people read it: headings, rounding and `mean ± deviation`."""

import math

import pandas as pd

from noisebatch.reporting.table import WINDOW

CONVEX = {"train_objective": "Objective", "gap": "Gap"}


def results(table: pd.DataFrame) -> pd.DataFrame:
    headings = {
        f"{prefix}_{score}": f"{split} {score}"
        for score in _scores(table)
        for prefix, split in (("val", "Validation"), ("test", "Test"))
    }
    costs = {"steps": "Steps", "samples": "Examples", "grad_evals": "Gradient evaluations"}
    return _view(table, {"seeds": "Seeds", **headings, **CONVEX, **costs, "seconds": "Seconds"})


def training(table: pd.DataFrame) -> pd.DataFrame:
    finals = {f"final_{score}": f"Final {score}" for score in _scores(table)}
    means = {"mean_loss": "Mean loss", "mean_batch_size": "Mean batch"}
    return _view(table, finals | means | _both_ends("batch_size", "Batch"))


def noise(table: pd.DataFrame) -> pd.DataFrame:
    ends = _both_ends("grad_variance", "Variance") | _both_ends("snr", "SNR")
    return _view(table, ends | {"noise_scale": "Final noise scale"})


def recommendations(table: pd.DataFrame) -> pd.DataFrame:
    headings = {"batch": "Batch", "low": "From", "high": "To", "lr": "Learning rate"}
    columns = {f"recommended_{key}": heading for key, heading in headings.items()}
    return _view(table, {"median_noise_scale": "Median noise scale"} | columns)


def compact_table(table: pd.DataFrame) -> str:
    """The few columns that fit a terminal."""
    headings = {"seeds": "Seeds"}
    for score in _scores(table)[:-1] or ["loss"]:
        headings |= {f"val_{score}": f"Val {score}", f"test_{score}": f"Test {score}"}
    costs = {"mean_batch_size": "Mean batch", "samples": "Examples", "seconds": "Seconds"}
    return _view(table, headings | CONVEX | costs).to_string()


def _scores(table: pd.DataFrame) -> list[str]:
    """The metrics, then the loss."""
    means = (name for name in table.columns if f"{name}_std" in table)
    scores = (name.removeprefix("final_") for name in means if name.startswith("final_"))
    return sorted(scores, key=lambda score: (score == "loss", score))


def _both_ends(column: str, heading: str) -> dict[str, str]:
    return {f"{column}_{end}_{WINDOW}": f"{heading}, {end} {WINDOW}" for end in ("first", "last")}


def _view(table: pd.DataFrame, headings: dict[str, str]) -> pd.DataFrame:
    """Text cells under the headings, without the columns that no run measured."""
    rows = table.to_dict("records")
    names = [
        row["name"]
        + ("" if row["status"] == "finished" else f" (seed {row['seed']}, {row['status']})")
        for row in rows
    ]
    cells = {
        heading: [_cell(column, row[column], row.get(f"{column}_std", math.nan)) for row in rows]
        for column, heading in headings.items()
        if table[column].notna().any()
    }
    return pd.DataFrame(cells, index=names)


def _cell(column: str, mean: float, deviation: float) -> str:
    if math.isnan(mean):
        return "-"
    values = (mean, deviation) if deviation > 0 else (mean,)
    if column.endswith("_accuracy"):
        return " ± ".join(f"{100 * value:.1f}" for value in values) + "%"
    if column == "train_objective" and not deviation > 0:  # solvers differ in the ninth digit
        return f"{mean:.10g}"
    if column == "recommended_lr":
        return " ± ".join(f"{value:.2g}" for value in values)
    if 1e3 <= abs(mean) < 1e9 or "batch_size" in column or column.startswith("recommended_"):
        return " ± ".join(f"{value:,.0f}" for value in values)
    # Four significant digits for the mean; the deviation is written to the same place.
    if deviation > 0 and 1e-3 <= abs(mean) < 1e3:
        decimals = 3 - math.floor(math.log10(abs(mean)))
        return " ± ".join(f"{value:.{decimals}f}" for value in values)
    return " ± ".join(f"{value:.4g}" for value in values)
