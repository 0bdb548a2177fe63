"""The steps of one round of Katyusha (Allen-Zhu 2017).

    x = τ z + ½ snapshot + (½ − τ) y;  z ← prox(z − α g);  y ← prox(x − η g)
    total ← decay · total + y

Here g is SVRG's gradient at x, η = 1/3L is a feature's own step, and α = η/τ.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from noisebatch.linear.compiling import (
    Floats,
    Integers,
    called,
    inlined,
    kernel,
    summing_kernel,
)
from noisebatch.linear.first_order.table_steps import (
    Examples,
    into_corrections,
    prefetch_dense,
    prefetch_sparse,
)
from noisebatch.linear.kernels.sparse_products import Csr
from noisebatch.linear.objective.penalty import NO_PENALTY, Penalty, prox

SHORT = 4  # this few idle steps are quicker taken one by one
Triple = tuple[float, float, float]


class Round(NamedTuple):
    tau: float
    decay: float
    penalty: Penalty


class State(NamedTuple):
    """`mean` is the loss's gradient at the snapshot."""

    z: Floats
    y: Floats
    total: Floats
    snapshot: Floats
    mean: Floats


@inlined
def _mix(z: float, y: float, snapshot: float, tau: float) -> float:
    return tau * z + 0.5 * snapshot + (0.5 - tau) * y


@inlined
def _step(now: Triple, snapshot: float, gradient: float, step: float, plan: Round) -> Triple:
    z, y, total = now
    long = step * (1 / plan.tau)
    y = prox(_mix(z, y, snapshot, plan.tau) - step * gradient, step, plan.penalty)
    return prox(z - long * gradient, long, plan.penalty), y, plan.decay * total + y


@inlined
def _update(state: State, a: int, b: int, correction: float, step: Any, plan: Round) -> None:
    z, y, total, snapshot, mean = state
    now = (z[a, b], y[a, b], total[a, b])
    z[a, b], y[a, b], total[a, b] = _step(now, snapshot[a, b], mean[a, b] + correction, step, plan)


@summing_kernel
def dense_steps(
    rows: NDArray[Any],
    examples: Examples,
    order: Integers,
    plan: Round,
    steps: Floats,
    state: State,
) -> None:
    """The state has a row for each output."""
    z, y, _, snapshot, _ = state
    outputs, features = len(z), rows.shape[1]
    own, unpenalised = examples.own, Round(plan.tau, plan.decay, NO_PENALTY)
    for t in range(len(order)):
        i = order[t]
        prefetch_dense(rows, order, t)
        for k in range(outputs):
            margin = _mix(z[k, features], y[k, features], snapshot[k, features], plan.tau)
            for j in range(features):
                margin += rows[i, j] * _mix(z[k, j], y[k, j], snapshot[k, j], plan.tau)
            own[k] = margin
        into_corrections(examples, i, own, outputs, False)
        for k in range(outputs):
            push = examples.boosts[i] * own[k]
            for j in range(features):
                _update(state, k, j, push * rows[i, j], steps[j], plan)
            _update(state, k, features, push, steps[features], unpenalised)


@inlined
def _leap(
    now: Triple, count: int, snapshot: float, gradient: float, step: float, plan: Round
) -> Triple:
    """`count` idle steps during which z and y keep their signs, or stay at zero.

    A step is then an affine map, z' = zz z + z1 and so on, whose powers come from squaring.
    """
    (z, y, total), (tau, tt, (l2, l1, _)) = now, plan
    smooth = plan.penalty.l1_below == 0
    zz = 1 / (1 + step / tau * l2) if smooth or z != 0 else 0.0
    z1 = -zz * step / tau * (gradient + (l1 if z > 0 else -l1))
    shrink = 1 / (1 + step * l2) if smooth or y != 0 else 0.0
    yz, yy = shrink * tau, shrink * (0.5 - tau)
    y1 = shrink * (0.5 * snapshot - step * (gradient + (l1 if y > 0 else -l1)))
    tz, ty, t1 = yz, yy, y1
    while count:
        if count & 1:
            z, y, total = zz * z + z1, yz * z + yy * y + y1, tz * z + ty * y + tt * total + t1
        count >>= 1
        t1 += tz * z1 + ty * y1 + tt * t1
        tz, ty, tt = tz * (zz + tt) + ty * yz, ty * (yy + tt), tt * tt
        y1, yz, yy = y1 + yz * z1 + yy * y1, yz * (zz + yy), yy * yy
        z1, zz = z1 + zz * z1, zz * zz
        if yy < 1e-100:  # subnormal numbers are slow
            yy = 0.0
    return z, y, total


@inlined
def _same_signs(a: Triple, b: Triple) -> bool:
    return bool(np.sign(a[0]) == np.sign(b[0]) and np.sign(a[1]) == np.sign(b[1]))


@called
def _idle(
    now: Triple, count: int, snapshot: float, gradient: float, step: float, plan: Round
) -> Triple:
    """`count` steps in which a weight's gradient is the snapshot's."""
    if plan.penalty.l1_below == 0:
        return _leap(now, count, snapshot, gradient, step, plan)
    span = count
    while count:
        before, now = now, _step(now, snapshot, gradient, step, plan)
        count -= 1
        # z moves one way only. y can turn round once, and goes less than its last move before it
        # does. So if y is further from zero than that, signs that hold at both ends hold between.
        if not _same_signs(before, now) or abs(before[1]) > 2 * abs(now[1]):
            span = count
            continue
        span = min(span, count)
        while span > SHORT:
            near = _leap(now, span - 1, snapshot, gradient, step, plan)
            end = _step(near, snapshot, gradient, step, plan)
            if _same_signs(now, near) and _same_signs(now, end):
                now, count = end, count - span
                break
            span //= 2
    return now


@inlined
def _catch_up(state: State, j: int, k: int, count: int, step: float, plan: Round) -> None:
    z, y, total, snapshot, mean = state
    if count:
        now = (z[j, k], y[j, k], total[j, k])
        z[j, k], y[j, k], total[j, k] = _idle(now, count, snapshot[j, k], mean[j, k], step, plan)


@kernel
def sparse_steps(
    rows: Csr,
    examples: Examples,
    order: Integers,
    plan: Round,
    steps: Floats,
    state: State,
    done: Integers,
) -> None:
    """The iterates of `dense_steps`, with a row of the state for each feature. A weight is brought
    up to date only when a row needs it, and at the end. `done` starts at zero."""
    starts, columns, values = rows
    z, y, _, snapshot, _ = state
    features, outputs = len(z) - 1, z.shape[1]
    own, unpenalised = examples.own, Round(plan.tau, plan.decay, NO_PENALTY)
    for t in range(len(order)):
        i = order[t]
        prefetch_sparse(rows, examples, order, t)
        for k in range(outputs):
            own[k] = _mix(z[features, k], y[features, k], snapshot[features, k], plan.tau)
        for p in range(starts[i], starts[i + 1]):
            j = columns[p]
            for k in range(outputs):
                _catch_up(state, j, k, t - done[j], steps[j], plan)
                own[k] += values[p] * _mix(z[j, k], y[j, k], snapshot[j, k], plan.tau)
            done[j] = t + 1
        into_corrections(examples, i, own, outputs, False)
        for p in range(starts[i], starts[i + 1]):
            j = columns[p]
            for k in range(outputs):
                _update(state, j, k, examples.boosts[i] * own[k] * values[p], steps[j], plan)
        for k in range(outputs):
            _update(state, features, k, examples.boosts[i] * own[k], steps[features], unpenalised)
    for j in range(features):
        for k in range(outputs):
            _catch_up(state, j, k, len(order) - done[j], steps[j], plan)
