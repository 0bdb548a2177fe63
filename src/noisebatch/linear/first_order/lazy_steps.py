"""The iterates of `table_steps.dense_steps`, at the cost of a row's non-zeros.

While a feature is absent from the rows, its gradient is the table's mean, which does not change.
So the steps that it sat out are taken at once, in closed form, when a row next needs it.

All that a step needs of a feature lies in one record: the header, the weights, and the mean.
"""

import math

import numpy as np

from noisebatch.linear.compiling import Floats, Integers, called, inlined, kernel
from noisebatch.linear.first_order.table_steps import Examples, into_corrections, prefetch_sparse
from noisebatch.linear.kernels.instructions import LANES, any_positive, load, store
from noisebatch.linear.kernels.sparse_products import AHEAD, Csr, prefetch_row
from noisebatch.linear.objective.penalty import Penalty, prox, threshold

# The steps taken so far; η; 1 / (1 + η l2); and r, for which that is exp(−r l2).
DONE, STEP, SHRINK, RATE, HEADER = range(5)


def run(
    rows: Csr,
    examples: Examples,
    order: Integers,
    renew: bool,
    penalty: Penalty,
    steps: Floats,
    x: Floats,
    mean: Floats,
) -> None:
    """Updates x and mean, which have a row for each feature."""
    outputs, l2 = x.shape[1], penalty.l2
    width = 1 if outputs == 1 else math.ceil(outputs / LANES) * LANES
    records = np.zeros((len(x), HEADER + 2 * width))
    records[:, STEP], records[:, SHRINK] = steps, 1 / (1 + steps * l2)
    records[:, RATE] = np.log1p(steps * l2) / l2 if l2 else steps
    own_x, own_mean = records[:, HEADER:][:, :outputs], records[:, HEADER + width :][:, :outputs]
    own_x[:], own_mean[:] = x, mean
    classes, examples = None if outputs == 1 else width, examples._replace(own=np.zeros(width))
    _steps(rows, classes, examples, order, renew, penalty, records)
    x[:], mean[:] = own_x, own_mean


@inlined
def _reach(count: float, rate: float, l2: float) -> float:
    """S, such that `count` steps under a constant gradient g take x to x − S (g + l2 x)."""
    u = count * rate * l2
    if u > 0.02:
        return -math.expm1(-u) / l2
    tail = 1 / 24 - u * (1 / 120 - u * (1 / 720 - u * (1 / 5040)))
    return count * rate * (1 - u * (1 / 2 - u * (1 / 6 - u * tail)))


@called
def _idle_through_zero(
    x: float, gradient: float, count: float, step: float, rate: float, penalty: Penalty
) -> float:
    """`count` steps under a constant gradient, for a weight that may meet the kink at zero."""
    l2 = penalty.l2
    while count > 0:
        x, count = prox(x - step * gradient, step, penalty), count - 1
        if x == 0:
            if -penalty.l1 <= gradient <= penalty.l1_below:
                break
            continue
        pull = gradient + l2 * x + (penalty.l1 if x > 0 else -penalty.l1_below)
        end = x - _reach(count, rate, l2) * pull
        if end * x > 0:
            return end
        to_zero = -math.log1p(-l2 * x / pull) / (rate * l2) if l2 else x / (pull * rate)
        clear = np.floor(to_zero) if to_zero < count else count
        x, count = x - _reach(clear, rate, l2) * pull, count - clear
    return x


@inlined
def _catch_up(records: Floats, j: int, classes: int | None, now: int, penalty: Penalty) -> None:
    l2, l1, l1_below = penalty
    width = 1 if classes is None else classes
    count, first = now - records[j, DONE], np.intp(j) * (HEADER + 2 * width) + HEADER
    reach = _reach(count, records[j, RATE], l2)
    for k in range(0, width, LANES):
        start, gradient = (
            load(records, first + k, classes),
            load(records, first + width + k, classes),
        )
        end = start - reach * (gradient + l2 * start)
        if l1_below:
            end = threshold(end, reach + 1e-300, penalty)
            # That is exact, but for a weight that reaches zero and is pulled on through it.
            pull = gradient - min(max(gradient, -l1), l1_below)
            if any_positive(min(start * pull, 1e-300 - start * end)):
                for at in range(HEADER + k, HEADER + min(k + LANES, width)):
                    step, rate = records[j, STEP], records[j, RATE]
                    records[j, at] = _idle_through_zero(
                        records[j, at], records[j, at + width], count, step, rate, penalty
                    )
                continue
        store(records, first + k, end)


@kernel
def _steps(
    rows: Csr,
    classes: int | None,
    examples: Examples,
    order: Integers,
    renew: bool,
    penalty: Penalty,
    records: Floats,
) -> None:
    """`classes` is None for one output, and otherwise their number rounded up to whole lanes."""
    starts, columns, values = rows
    outputs, width = (1, 1) if classes is None else (examples.table.shape[1], classes)
    own, bias, size = examples.own, len(records) - 1, HEADER + 2 * width
    for t in range(len(order)):
        i = order[t]
        prefetch_sparse(rows, examples, order, t)
        upcoming = np.intp(starts[order[min(t + 1, len(order) - 1)]]) - np.intp(starts[i])
        for p in range(starts[i], starts[i + 1]):
            if classes is not None:
                prefetch_row(records, columns, np.intp(p) + AHEAD)
            _catch_up(records, columns[p], classes, t, penalty)
        for k in range(0, width, LANES):
            margin = load(records, bias * size + HEADER + k, classes)
            for p in range(starts[i], starts[i + 1]):
                at = np.intp(columns[p]) * size + HEADER + k
                margin = margin + values[p] * load(records, at, classes)
            store(own, k, margin)
        into_corrections(examples, i, own, outputs, renew)
        boost, fraction = examples.boosts[i], renew * examples.fractions[i]
        for p in range(starts[i], starts[i + 1]):
            j, value = columns[p], values[p]
            if classes is not None:
                prefetch_row(records, columns, np.intp(p) + upcoming)
            step, shrink, records[j, DONE] = records[j, STEP], records[j, SHRINK], t + 1
            for k in range(0, width, LANES):
                at, change = np.intp(j) * size + HEADER + k, value * load(own, k, classes)
                gradient = load(records, at + width, classes)
                moved = load(records, at, classes) - step * (boost * change + gradient)
                if penalty.l1_below:
                    moved = threshold(moved, step, penalty)
                store(records, at, shrink * moved)
                store(records, at + width, gradient + fraction * change)
        for k in range(outputs):
            gradient = records[bias, HEADER + width + k]
            records[bias, HEADER + k] -= records[bias, STEP] * (boost * own[k] + gradient)
            records[bias, HEADER + width + k] += fraction * own[k]
    for feature in range(bias):
        _catch_up(records, np.uint32(feature), classes, len(order), penalty)  # type: ignore[arg-type]
