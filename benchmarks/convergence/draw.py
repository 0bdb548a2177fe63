"""Draw each method beside its bound: `python benchmarks/convergence/draw.py [FOLDER]`."""

import argparse
import io
import math
from pathlib import Path

import rates_methods
import rates_sgd
from matplotlib.figure import Figure
from PIL import Image

FIGURES = (
    rates_sgd.paths,
    rates_sgd.sgd_rates,
    rates_sgd.noise_ball,
    rates_sgd.batch_variance,
    rates_sgd.gradient_samples,
    rates_methods.methods,
    rates_methods.complexity,
)
STYLES = {
    "line": {"linewidth": 1.3},
    "dots": {"linewidth": 1, "marker": "o", "markersize": 4},
    "cloud": {"linestyle": "", "marker": ".", "markersize": 3, "alpha": 0.6},
    "theory": {"linewidth": 1.2, "linestyle": "--"},
    "contour": {"linewidth": 0.7, "color": "0.85"},
}
PANEL_INCHES = {1: (6, 4.4), 2: (4.6, 3.4), 3: (3.4, 2.6)}


def draw(panels, path):
    columns = min(len(panels), 3)
    rows, (width, height) = math.ceil(len(panels) / columns), PANEL_INCHES[columns]
    figure = Figure((columns * width, rows * height), dpi=100, layout="constrained")
    for axes, panel in zip(figure.subplots(rows, columns, squeeze=False).flat, panels, strict=True):
        for series in panel.series:
            style = {"color": f"C{series.colour}"} | STYLES[series.style]
            axes.plot(series.x, series.y, label=series.label, **style)
        axes.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label, **panel.settings)
        axes.legend(fontsize=8, frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture := io.BytesIO())
    Image.open(picture).convert("RGB").quantize(128).save(path, optimize=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).parents[2] / "docs" / "figures"
    parser.add_argument("folder", nargs="?", type=Path, default=default)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for figure in FIGURES:
        draw(figure(), path := folder / f"rates_{figure.__name__}.png")
        print(path, flush=True)


if __name__ == "__main__":
    main()
