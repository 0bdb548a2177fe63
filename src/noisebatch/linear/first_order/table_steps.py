"""The steps of SAGA, SVRG and SGD: x ← prox(x − η g), with g = boost_i (∇f_i(x) − table_i) + mean.

For a linear model the table holds slopes. SAGA renews an entry at each step, SVRG keeps those of
its snapshot, and SGD leaves them at zero. Each feature has its own η; the intercept's comes last.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from noisebatch.linear.compiling import Floats, Integers, inlined, summing_kernel
from noisebatch.linear.kernels.instructions import prefetch
from noisebatch.linear.kernels.sparse_products import Csr
from noisebatch.linear.objective.losses import turn_into_slopes
from noisebatch.linear.objective.penalty import Penalty, prox, threshold

AHEAD = 4  # steps between asking for a row and using it


class Examples(NamedTuple):
    """`boosts` is each example's fraction over its probability of being drawn. `own` is scratch."""

    loss: int
    targets: Floats
    fractions: Floats
    boosts: Floats
    table: Floats
    own: Floats


@inlined
def into_corrections(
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
def prefetch_entries(rows: Csr, order: Integers, t: int) -> None:
    prefetch(rows.starts, order[min(t + 2 * AHEAD, len(order) - 1)])
    i = order[min(t + AHEAD, len(order) - 1)]
    for p in range(np.intp(rows.starts[i]), np.intp(rows.starts[i + 1]) + 15, 16):
        prefetch(rows.columns, p)
        prefetch(rows.values, p)
        prefetch(rows.values, p + 8)


@inlined
def prefetch_sparse(rows: Csr, examples: Examples, order: Integers, t: int) -> None:
    prefetch_entries(rows, order, t)
    i = order[min(t + AHEAD, len(order) - 1)]
    prefetch(examples.table, i * examples.table.shape[1])
    prefetch(examples.targets, i)
    prefetch(examples.fractions, i)
    prefetch(examples.boosts, i)


@inlined
def prefetch_dense(rows: NDArray[Any], order: Integers, t: int) -> None:
    first = order[min(t + 2, len(order) - 1)] * rows.shape[1]
    for j in range(0, rows.shape[1], 64 // rows.itemsize):
        prefetch(rows, first + j)


@summing_kernel
def dense_steps(
    rows: NDArray[Any],
    examples: Examples,
    order: Integers,
    renew: bool,
    penalty: Penalty,
    steps: Floats,
    shrinks: Floats,
    x: Floats,
    mean: Floats,
    paces: Floats | None,
    total: Floats | None,
) -> None:
    """x and mean have a row for each output, and `shrinks` is 1 / (1 + η l2). If given, `paces[t]`
    scales step t, and every iterate is added to `total`."""
    outputs, features, own = len(x), rows.shape[1], examples.own
    for t in range(len(order)):
        i = order[t]
        prefetch_dense(rows, order, t)
        pace = 1.0 if paces is None else paces[t]
        for k in range(outputs):
            margin = x[k, features]
            for j in range(features):
                margin += rows[i, j] * x[k, j]
            own[k] = margin
        into_corrections(examples, i, own, outputs, renew)
        for k in range(outputs):
            push, renewal = examples.boosts[i] * own[k], renew * examples.fractions[i] * own[k]
            for j in range(features):
                step, value, gradient = pace * steps[j], rows[i, j], mean[k, j]
                moved = x[k, j] - step * (push * value + gradient)
                if paces is None:
                    x[k, j] = threshold(moved, step, penalty) * shrinks[j]
                else:
                    x[k, j] = prox(moved, step, penalty)
                mean[k, j] = gradient + renewal * value
            x[k, features] -= pace * steps[features] * (push + mean[k, features])
            mean[k, features] += renewal
            if total is not None:
                for j in range(features + 1):
                    total[k, j] += x[k, j]
