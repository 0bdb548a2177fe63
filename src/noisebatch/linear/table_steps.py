"""The steps of SAGA, SVRG and SGD: x ← prox(x − η g), with g = boost_i (∇f_i(x) − table_i) + mean.

For a linear model the table holds slopes. SAGA renews an entry at each step, SVRG keeps those of
its snapshot, and SGD leaves them at zero. Each feature has its own η; the intercept's comes last.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from noisebatch.linear.compiling import Floats, Integers, inlined, kernel, prefetch
from noisebatch.linear.losses import turn_into_slopes
from noisebatch.linear.penalty import Penalty, prox
from noisebatch.linear.sparse_products import Csr

AHEAD = 4  # steps between asking for a row and using it


class Examples(NamedTuple):
    """`boosts` is each example's share over its probability of being drawn."""

    loss: int
    targets: Floats
    shares: Floats
    boosts: Floats
    table: Floats


@inlined
def turn_into_corrections(
    examples: Examples, i: int, margins: Floats, outputs: int, renew: bool
) -> None:
    """Replace example i's margins by its slopes less the table's."""
    turn_into_slopes(examples.loss, margins, outputs, examples.targets[i])
    for k in range(outputs):
        slope = margins[k]
        margins[k] = slope - examples.table[i, k]
        if renew:
            examples.table[i, k] = slope


@inlined
def prefetch_sparse(rows: Csr, examples: Examples, order: Integers, t: int) -> None:
    prefetch(rows.starts, order[min(t + 2 * AHEAD, len(order) - 1)])
    i = order[min(t + AHEAD, len(order) - 1)]
    first = np.intp(rows.starts[i])
    prefetch(rows.columns, first)
    prefetch(rows.columns, first + 16)
    prefetch(rows.values, first)
    prefetch(rows.values, first + 8)
    prefetch(rows.values, first + 16)
    prefetch(examples.table, i * examples.table.shape[1])
    prefetch(examples.targets, i)
    prefetch(examples.shares, i)
    prefetch(examples.boosts, i)


@inlined
def prefetch_dense(rows: NDArray[Any], order: Integers, t: int) -> None:
    first = order[min(t + 2, len(order) - 1)] * rows.shape[1]
    for j in range(0, rows.shape[1], 64 // rows.itemsize):
        prefetch(rows, first + j)


@kernel
def dense_steps(
    rows: NDArray[Any],
    examples: Examples,
    order: Integers,
    renew: bool,
    penalty: Penalty,
    steps: Floats,
    x: Floats,
    mean: Floats,
    paces: Floats | None,
    total: Floats | None,
) -> None:
    """Here x and mean have a row for each output. Step t is scaled by `paces[t]`, and the iterate
    that it gives is added to `total`."""
    outputs, features = len(x), rows.shape[1]
    own = np.empty(outputs)
    for t in range(len(order)):
        i = order[t]
        prefetch_dense(rows, order, t)
        pace = 1.0 if paces is None else paces[t]
        for k in range(outputs):
            margin = x[k, features]
            for j in range(features):
                margin += rows[i, j] * x[k, j]
            own[k] = margin
        turn_into_corrections(examples, i, own, outputs, renew)
        for k in range(outputs):
            push, renewal = examples.boosts[i] * own[k], renew * examples.shares[i] * own[k]
            for j in range(features):
                step, value = pace * steps[j], rows[i, j]
                x[k, j] = prox(x[k, j] - step * (push * value + mean[k, j]), step, penalty)
                mean[k, j] += renewal * value
            x[k, features] -= pace * steps[features] * (push + mean[k, features])
            mean[k, features] += renewal
            if total is not None:
                for j in range(features + 1):
                    total[k, j] += x[k, j]


def idle_rates(steps: Floats, l2: float) -> Floats:
    """For each feature, r such that one proximal step shrinks a weight by exp(−r l2)."""
    return np.log1p(steps * l2) / l2 if l2 else steps


@inlined
def _reach(count: float, rate: float, l2: float) -> float:
    """S, such that `count` steps under a constant gradient g take x to x − S (g + l2 x)."""
    u = count * rate * l2
    if u > 0.02:
        return -math.expm1(-u) / l2
    tail = 1 / 24 - u * (1 / 120 - u * (1 / 720 - u * (1 / 5040)))
    return count * rate * (1 - u * (1 / 2 - u * (1 / 6 - u * tail)))


@kernel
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
def _catch_up(
    x: Floats,
    mean: Floats,
    j: int,
    outputs: int,
    count: float,
    steps: Floats,
    rates: Floats,
    penalty: Penalty,
) -> None:
    """Give feature j the `count` steps that it sat out, during which its gradient was `mean`."""
    l2, l1, l1_below = penalty
    reach = _reach(count, rates[j], l2)
    if l1_below == 0:
        for k in range(outputs):
            x[j, k] -= reach * (mean[j, k] + l2 * x[j, k])
        return
    for k in range(outputs):
        start, gradient = x[j, k], mean[j, k]
        end = start - reach * (gradient + l2 * start + math.copysign(l1, start))
        kept_sign = end * start > 0
        x[j, k] = end if kept_sign else 0.0
        if not (kept_sign | ((-l1 <= gradient) & (gradient <= l1_below))):
            x[j, k] = _idle_through_zero(start, gradient, count, steps[j], rates[j], penalty)


@kernel
def sparse_steps(
    rows: Csr,
    classes: int | None,
    examples: Examples,
    order: Integers,
    renew: bool,
    penalty: Penalty,
    steps: Floats,
    rates: Floats,
    x: Floats,
    mean: Floats,
) -> None:
    """The iterates of `dense_steps`, with a row of x for each feature. A weight is brought up to
    date only when a row needs it, and at the end."""
    starts, columns, values = rows
    outputs, features = 1 if classes is None else classes, len(x) - 1
    own, done = np.empty(outputs), np.zeros(features)
    for t in range(len(order)):
        i = order[t]
        prefetch_sparse(rows, examples, order, t)
        for k in range(outputs):
            own[k] = x[features, k]
        for p in range(starts[i], starts[i + 1]):
            j = columns[p]
            _catch_up(x, mean, j, outputs, t - done[j], steps, rates, penalty)
            done[j] = t + 1
            for k in range(outputs):
                own[k] += values[p] * x[j, k]
        turn_into_corrections(examples, i, own, outputs, renew)
        boost, share = examples.boosts[i], renew * examples.shares[i]
        for p in range(starts[i], starts[i + 1]):
            j, value = columns[p], values[p]
            step = steps[j]
            for k in range(outputs):
                change, gradient = own[k] * value, mean[j, k]
                x[j, k] = prox(x[j, k] - step * (boost * change + gradient), step, penalty)
                mean[j, k] = gradient + share * change
        for k in range(outputs):
            x[features, k] -= steps[features] * (boost * own[k] + mean[features, k])
            mean[features, k] += share * own[k]
    for feature in range(features):
        _catch_up(x, mean, feature, outputs, len(order) - done[feature], steps, rates, penalty)
