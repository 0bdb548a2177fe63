"""One column against another: thinned for drawing, and pooled over seeds."""

import math
from dataclasses import dataclass

import numpy as np

from noisebatch.reporting.runs import Floats, Run


@dataclass(frozen=True)
class Curve:
    status: str
    x: Floats
    y: Floats
    deviation: Floats | None = None


def pooled_curves(pool: list[Run], y: str, x: str, max_points: int) -> list[Curve]:
    """The mean and standard deviation of the runs, over the stretch of x that they all cover.

    Runs that share no stretch cannot be averaged, and give a curve each.
    """
    curves = [_thinned(run, y, x, max_points) for run in pool]
    curves = [curve for curve in curves if curve.x.size]
    if len(curves) < 2:
        return curves
    start = max(curve.x[0] for curve in curves)
    shortest = min(curves, key=lambda curve: curve.x[-1])
    if start > shortest.x[-1]:
        return curves
    grid = np.append(start, shortest.x[shortest.x > start])
    values = np.array([np.interp(grid, curve.x, curve.y) for curve in curves])
    with np.errstate(invalid="ignore"):  # an infinite mean has no deviation
        return [Curve(shortest.status, grid, values.mean(axis=0), values.std(axis=0, ddof=1))]


def _thinned(run: Run, y: str, x: str, max_points: int) -> Curve:
    values = run.column(y)
    if y == "snr":
        # With no variance the logged ratio is only a measure of its epsilon.
        values = np.where(run.column("grad_variance") == 0, np.inf, values)
    points = np.stack([run.column(x), values])
    points = points[:, ~np.isnan(points).any(axis=0)]
    count = points.shape[1]
    if count > max_points:
        # Medians, because one infinite or huge reading would take over a window's mean.
        width = math.ceil(count / max_points)
        starts = np.linspace(0, count - width, max_points).round().astype(int)
        medians = np.median(points[:, starts[:, None] + np.arange(width)], axis=2)
        # Where a run began, and where it broke off, are kept exactly.
        points = np.hstack([points[:, :1], medians, *([] if run.finished else [points[:, -1:]])])
    return Curve(run.status, points[0], points[1])
