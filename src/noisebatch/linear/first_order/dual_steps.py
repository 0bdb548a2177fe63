"""The steps of dual coordinate ascent (Shalev-Shwartz and Zhang 2013), for an L2 penalty.

Each example keeps slopes θ_i, and the weights are W = −Σ r_i a_i θ_i, with r_i = s_i / l2. A step
moves θ_i towards the slopes at its margins z. That moves z by −q Δθ, where q = r_i ‖a_i‖², so the
two meet on the way. The step takes the loss's curvature to be its largest along the way, and so
needs no logarithm and no inner loop.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from noisebatch.linear.compiling import Floats, Integers, inlined, kernel, summing_kernel
from noisebatch.linear.first_order.table_steps import AHEAD, prefetch_dense, prefetch_entries
from noisebatch.linear.kernels.instructions import LANES, load, prefetch, store
from noisebatch.linear.kernels.sparse_products import Csr, prefetch_row, row_times
from noisebatch.linear.objective.losses import SQUARES, turn_into_slopes

# All that a step needs of an example lies in one record: y, r, q (negative until its first step),
# what its last step returned, and then its slopes.
TARGET, REACH, STIFFNESS, MISS, HEADER = range(5)


@inlined
def _step(loss: int, records: Floats, i: int, classes: int | None, own: Floats) -> float:
    """Replace the margins in `own` by the factors with which the row is added to the weights.

    Returns r q times the squared distance between the two sets of slopes.
    """
    target, reach, q = records[i, TARGET], records[i, REACH], records[i, STIFFNESS]
    outputs = 1 if classes is None else records.shape[1] - HEADER
    turn_into_slopes(loss, own, outputs, target)
    if classes is None:
        old, new, curvature = records[i, HEADER], own[0], 1.0
        if loss != SQUARES:
            nearest = min(max(0.5, min(abs(old), abs(new))), max(abs(old), abs(new)))
            curvature = nearest * (1 - nearest)
        change = (new - old) / (1 + q * curvature)
        records[i, HEADER], own[0] = old + change, -reach * change
        records[i, MISS] = reach * q * (new - old) ** 2
        return np.float64(records[i, MISS])
    # The Hessian is diag(p) − ppᵀ with each p at its larger end. The changes add up to 0.
    distance = changes = shares = 0.0
    for k in range(outputs):
        old, new = records[i, HEADER + k], own[k]
        p = max(old, new) + (k == target)
        damping = 1 / (1 + q * p)
        own[k], own[classes + k] = (new - old) * damping, p * damping
        distance, changes = distance + (new - old) ** 2, changes + own[k]
        shares += own[classes + k]
    for k in range(outputs):
        change = own[k] - own[classes + k] * (changes / shares)
        records[i, HEADER + k] += change
        own[k] = -reach * change
    records[i, MISS] = reach * q * distance
    return np.float64(records[i, MISS])


@summing_kernel
def dense_steps(
    rows: NDArray[Any],
    centre: Floats,
    classes: int | None,
    loss: int,
    records: Floats,
    order: Integers,
    bias_square: float,
    weights: Floats,
    own: Floats,
    row: Floats,
) -> float:
    """On the rows less `centre`. `weights` has a row for each output. The intercept is the weight
    of a constant feature, whose square is `bias_square`. `own` and `row` are scratch."""
    features, total = rows.shape[1], 0.0
    for t in range(len(order)):
        i = order[t]
        prefetch_dense(rows, order, t)
        prefetch(records, order[min(t + AHEAD, len(order) - 1)] * records.shape[1])
        square = bias_square
        for j in range(features):
            row[j] = rows[i, j] - centre[j]
            square += row[j] * row[j]
        records[i, STIFFNESS] = records[i, REACH] * square
        for k in range(len(weights)):
            margin = weights[k, features]
            for j in range(features):
                margin += row[j] * weights[k, j]
            own[k] = margin
        total += _step(loss, records, i, classes, own)
        for k in range(len(weights)):
            push = own[k]
            for j in range(features):
                weights[k, j] += push * row[j]
            weights[k, features] += push * bias_square
    return total


@kernel
def sparse_steps(
    rows: Csr,
    classes: int | None,
    loss: int,
    records: Floats,
    order: Integers,
    bias_square: float,
    weights: Floats,
    own: Floats,
) -> float:
    """As `dense_steps`, with a row of weights for each feature, `classes` wide: whole lanes."""
    starts, columns, values = rows
    width, total = 1 if classes is None else classes, 0.0
    for t in range(len(order)):
        i, upcoming = order[t], order[min(t + AHEAD, len(order) - 1)]
        prefetch_entries(rows, order, t)
        prefetch(records, upcoming * records.shape[1])
        if records[i, STIFFNESS] < 0:
            square = bias_square
            for p in range(starts[i], starts[i + 1]):
                square += np.float64(values[p]) ** 2
            records[i, STIFFNESS] = records[i, REACH] * square
        for k in range(0, width, LANES):
            store(own, k, row_times(rows, i, weights, k, classes, None))
        total += _step(loss, records, i, classes, own)
        ahead = np.intp(starts[order[min(t + 1, len(order) - 1)]]) - np.intp(starts[i])
        for p in range(starts[i], starts[i + 1]):
            at, value = np.intp(columns[p]) * width, np.float64(values[p])
            if classes is not None:
                prefetch_row(weights, columns, np.intp(p) + ahead)
            for k in range(0, width, LANES):
                store(
                    weights, at + k, load(weights, at + k, classes) + value * load(own, k, classes)
                )
        if bias_square:  # or each step would wait for the one before, to add a zero
            for k in range(width):
                weights[-1, k] += bias_square * own[k]
    return total
