"""Choose a report's figures and write its files."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from noisebatch.errors import InputError
from noisebatch.formats.files import atomic_write
from noisebatch.reporting.configurations import Configuration, load_configurations, metrics_of
from noisebatch.reporting.critical import CriticalBatch, draw_critical_batch, fit_critical_batch
from noisebatch.reporting.figures import Panel, draw_figure
from noisebatch.reporting.page import render_page
from noisebatch.reporting.table import as_csv, summary_table


@dataclass(frozen=True)
class Report:
    page: Path
    table: pd.DataFrame
    critical_batch: CriticalBatch | None


def write_report(folders: Iterable[str | Path], out: str | Path) -> Report:
    """Write summary.csv, the figures and report.html into `out`. No run has files so named."""
    out = Path(out)
    if out.exists() and not out.is_dir():
        raise InputError(f"cannot write the report into {out}: it is not a folder")
    configurations = load_configurations(folders)
    table = summary_table(configurations)
    images = {
        column: _png(draw_figure(configurations, panels))
        for column, panels in plan_figures(configurations).items()
    }
    if critical := fit_critical_batch(configurations):
        images["critical_batch"] = _png(draw_critical_batch(critical))
    # A user's metric can have any name, so it is quoted to make a file name.
    files = {f"{quote(column, safe='')}.png": png for column, png in images.items()}
    files["summary.csv"] = as_csv(table).encode()
    files["report.html"] = render_page(configurations, table, images, critical).encode()
    for name, content in files.items():
        with atomic_write(out / name) as file:
            file.write(content)
    return Report(out / "report.html", table, critical)


def plan_figures(configurations: Sequence[Configuration]) -> dict[str, list[Panel]]:
    """The panels of each figure, by the column it shows. Columns never measured get none."""
    runs = [run for each in configurations for run in each.runs]
    costs = ["step", "samples", "seconds"]
    if any((run.column("grad_evals") - run.column("samples")).any() for run in runs):
        costs.insert(2, "grad_evals")
    scores = [*(f"val_{metric}" for metric in metrics_of(configurations)), "val_loss", "loss"]
    scores += ["train_objective", "gap"]
    x_axes = dict.fromkeys(scores, costs)
    x_axes |= dict.fromkeys(("batch_size", "grad_variance", "snr", "noise_scale"), costs[:2])
    return {
        y: [(y, x) for x in xs]
        for y, xs in x_axes.items()
        if not all(np.isnan(run.column(y)).all() for run in runs)
    }


def _png(figure: Figure) -> bytes:
    buffer = BytesIO()
    with warnings.catch_warnings():
        # A name in a script that the font lacks is still right in the tables.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
