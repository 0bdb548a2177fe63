"""Choose an axis's scale and range so that a few wild values do not flatten the rest."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from noisebatch.reporting.curves import Curve
from noisebatch.reporting.runs import Floats

LOSSES = ("loss", "val_loss", "train_objective", "gap")
LOGARITHMIC = (*LOSSES, "batch_size", "grad_norm", "grad_variance", "snr", "noise_scale")
BLOWN_UP = 10  # a loss this many times the highest starting loss is off the scale
DIVERGED_REACH = 2  # diverged runs may stretch the others' range by this factor
UNEVEN_LENGTHS = 10  # runs this different in length are drawn on a logarithmic x axis
HUGE = 1e100  # as good as infinite: an axis that reaches further overflows
MARGIN = 0.06


@dataclass(frozen=True)
class Scale:
    log: bool
    low: float
    high: float


def y_scale(column: str, curves: Sequence[Curve]) -> Scale:
    values = _finite([curve.y for curve in curves])
    log = column in LOGARITHMIC and bool((values >= 0).all() and values.any())
    if log:
        values = values[values > 0]
    starts = _finite([curve.y[:1] for curve in curves])
    if log and column in LOSSES and starts.any():
        values = values[values <= BLOWN_UP * starts.max()]
    stable = np.intersect1d(values, _finite([c.y for c in curves if c.status != "diverged"]))
    if stable.size:
        values = values[np.abs(values) <= DIVERGED_REACH * np.abs(stable).max()]
        if log:
            values = values[values >= stable.min() / DIVERGED_REACH]
    if not values.size:
        return Scale(log=False, low=0, high=1)
    ends = np.array([values.min(), values.max()])
    return Scale(log, *(np.exp(_padded(np.log(ends))) if log else _padded(ends)))


def x_is_log(curves: Sequence[Curve]) -> bool:
    ends = [curve.x[-1] for curve in curves if curve.status == "finished"]
    return bool(ends and 0 < UNEVEN_LENGTHS * min(ends) < max(ends))


def _finite(arrays: Sequence[Floats]) -> Floats:
    values: Floats = np.concatenate([np.empty(0), *arrays])
    return values[np.abs(values) < HUGE]


def _padded(ends: Floats) -> Floats:
    span = float(ends[1] - ends[0]) or max(abs(float(ends[0])), 1)
    return np.array([ends[0] - MARGIN * span, ends[1] + MARGIN * span])
