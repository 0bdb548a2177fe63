"""A figure: panels side by side, over one legend."""

import math
import textwrap
from collections import Counter
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D

from noisebatch.reporting.configurations import Configuration
from noisebatch.reporting.curves import pooled_curves
from noisebatch.reporting.panels import draw_panel
from noisebatch.reporting.styles import END_MARKERS, LINE_STYLES, Style, styles_for

Panel = tuple[str, str]

LEGEND_LIMIT = 60  # beyond this, the colours in the page's tables are the legend
# In inches. Legend sizes are estimates for 9-point text.
PANEL_WIDTH, PANEL_HEIGHT, MIN_WIDTH = 4.4, 3.8, 7.0
CHARACTER_WIDTH, HANDLE_WIDTH, LINE_HEIGHT = 0.078, 0.7, 0.2


def draw_figure(configurations: Sequence[Configuration], panels: Sequence[Panel]) -> Figure:
    """Draw each `(y, x)` pair of columns of metrics.csv as a panel.

    For example, `panels` may be `[("batch_size", "step"), ("val_accuracy", "samples")]`.
    """
    width = max(MIN_WIDTH, PANEL_WIDTH * len(panels))
    # The padding leaves room for the marks on a panel's top edge.
    figure = Figure(figsize=(width, PANEL_HEIGHT), layout=ConstrainedLayoutEngine(h_pad=0.08))
    styles = styles_for(len(configurations))
    # Many curves are only readable when each is smooth.
    max_points = 300 if len(configurations) <= 3 else 60
    drawn: set[Style] = set()
    for axes, (y, x) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        styled = [
            (curve, style)
            for configuration, style in zip(configurations, styles, strict=True)
            for pool in configuration.pools
            for curve in pooled_curves(pool, y, x, max_points)
        ]
        draw_panel(axes, y, x, styled)
        drawn.update(style for _, style in styled)
    if 0 < len(drawn) <= LEGEND_LIMIT:
        pairs = zip(configurations, styles, strict=True)
        _add_legend(figure, [(each, style) for each, style in pairs if style in drawn])
    return figure


def _add_legend(figure: Figure, entries: Sequence[tuple[Configuration, Style]]) -> None:
    width = figure.get_figwidth()
    line_length = int((width - HANDLE_WIDTH) / CHARACTER_WIDTH)
    labels = [textwrap.fill(_legend_label(each), line_length) for each, _ in entries]
    handles = [Line2D([], [], color=s.colour, marker=s.marker, linewidth=2) for _, s in entries]
    statuses = {run.status for each, _ in entries for run in each.runs}
    for status, marker in END_MARKERS.items():
        if status in statuses:
            labels.append(status)
            handles.append(Line2D([], [], color="k", linestyle=LINE_STYLES[status], marker=marker))

    column_width = HANDLE_WIDTH + CHARACTER_WIDTH * max(map(len, labels))
    columns = max(1, int(width / column_width))
    rows = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
    figure.set_figheight(PANEL_HEIGHT + LINE_HEIGHT * rows)
    legend = figure.legend(
        handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=9
    )
    for text in legend.get_texts():
        text.set_parse_math(False)


def _legend_label(configuration: Configuration) -> str:
    unfinished = Counter(run.status for run in configuration.runs if not run.finished)
    notes = ", ".join(f"{count} {status}" for status, count in sorted(unfinished.items()))
    return f"{configuration.name} ({notes})" if notes else configuration.name
