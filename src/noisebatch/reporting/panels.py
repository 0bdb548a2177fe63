"""Draw curves on one pair of axes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter

from noisebatch.reporting.curves import Curve
from noisebatch.reporting.scales import Scale, x_is_log, y_scale
from noisebatch.reporting.styles import END_MARKERS, LINE_STYLES, Style

LABELS = {
    "step": "Steps",
    "samples": "Examples",
    "grad_evals": "Gradient evaluations",
    "seconds": "Seconds",
    "loss": "Training loss",
    "train_objective": "Training objective",
    "critical_batch": "Critical batch",
    "gap": "Duality gap",
    "batch_size": "Batch size",
    "grad_variance": "Gradient variance",
    "snr": "Signal-to-noise ratio",
    "noise_scale": "Noise scale",
}
ON_TOP: dict[str, Any] = {"clip_on": False, "in_layout": False, "zorder": 3}
SPARSE = 20  # a curve with this few points shows each of them


def label_of(column: str) -> str:
    if column.startswith("val_"):
        return f"Validation {column.removeprefix('val_')}"
    return LABELS.get(column, column)


def draw_panel(axes: Axes, y: str, x: str, styled: Sequence[tuple[Curve, Style]]) -> None:
    curves = [curve for curve, _ in styled]
    scale = y_scale(y, curves)
    axes.set_xscale("log" if x_is_log(curves) else "linear")
    axes.set_yscale("log" if scale.log else "linear")
    axes.set_ylim(scale.low, scale.high)
    for curve, style in styled:
        _draw_line(axes, curve, style, scale)
    _draw_bands(axes, styled, scale)
    _draw_marks(axes, styled, scale)
    axes.set_xlabel(label_of(x), parse_math=False)
    axes.set_ylabel(label_of(y), parse_math=False)
    _set_ticks(axes, y, x, scale)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_line(axes: Axes, curve: Curve, style: Style, scale: Scale) -> None:
    on_scale = np.clip(curve.y, scale.low, scale.high)
    off = (curve.y > scale.high) | (curve.y < scale.low)
    # The line runs to the edge and stops; running along the edge would look like a value.
    hidden = off & np.append(True, off[:-1]) & np.append(off[1:], True)
    sparse = len(curve.x) <= SPARSE
    axes.plot(
        curve.x,
        np.where(hidden | np.isinf(curve.y), np.nan, on_scale),
        color=style.colour,
        linestyle=LINE_STYLES[curve.status],
        linewidth=1.2,
        marker=style.marker or ("." if sparse else ""),
        markersize=4,
        markevery=1 if sparse else len(curve.x) // 5,
    )


def _draw_bands(axes: Axes, styled: Sequence[tuple[Curve, Style]], scale: Scale) -> None:
    """As one collection: an artist for each would be most of a large report's time."""
    outlines, colours = [], []
    for curve, style in styled:
        if curve.deviation is None:
            continue
        for known in np.ma.clump_unmasked(np.ma.masked_invalid(curve.deviation)):
            x, y, spread = curve.x[known], curve.y[known], curve.deviation[known]
            edges = np.append(y - spread, (y + spread)[::-1]).clip(scale.low, scale.high)
            outlines.append(np.column_stack([np.append(x, x[::-1]), edges]))
            colours.append(style.colour)
    bands = PolyCollection(outlines, facecolors=colours, alpha=0.15, linewidths=0)
    axes.add_collection(bands, autolim=False)


def _draw_marks(axes: Axes, styled: Sequence[tuple[Curve, Style]], scale: Scale) -> None:
    """Values off the scale, and the ends of unfinished runs."""
    marks: dict[str, list[tuple[float, float, str]]] = defaultdict(list)
    for curve, style in styled:
        places = {
            "^": np.flatnonzero(curve.y > scale.high),
            "v": np.flatnonzero(curve.y < scale.low),
        }
        if curve.status in END_MARKERS:
            places[END_MARKERS[curve.status]] = np.array([-1])
        for marker, at in places.items():
            shown = at[:: 1 + at.size // SPARSE]
            marks[marker] += [(curve.x[index], curve.y[index], style.colour) for index in shown]
    for marker, points in marks.items():
        if points:
            x, y, colours = zip(*points, strict=True)
            area, edge = (64, 2) if marker in END_MARKERS.values() else (16, 0)
            on_scale = np.clip(y, scale.low, scale.high)
            axes.scatter(x, on_scale, area, list(colours), marker=marker, linewidths=edge, **ON_TOP)


def _set_ticks(axes: Axes, y: str, x: str, scale: Scale) -> None:
    axes.xaxis.set_major_formatter("{x:g}" if x == "seconds" else EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(PercentFormatter(1) if y.endswith("accuracy") else "{x:g}")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_minor_locator(NullLocator())
    if not scale.log:
        return
    # Powers of ten alone would leave a narrow logarithmic axis with one label or none.
    ratio = scale.high / scale.low
    if ratio < 8:
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    elif y == "batch_size":
        axes.yaxis.set_major_locator(LogLocator(base=2))
    elif ratio < 1000:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
