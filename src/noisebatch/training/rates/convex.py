"""The constants of a linear model's problem, from its data."""

import math
from dataclasses import dataclass, replace

import torch

from noisebatch.data.order import Order
from noisebatch.data.preparation import prepare
from noisebatch.data.sources.sparse import SparseSplit
from noisebatch.data.splits import Splits
from noisebatch.models.linear import Linear
from noisebatch.theory.step_sizes import Smoothness, linear_smoothness

SAMPLE_NUMBERS = 1 << 25  # dense data larger than this is judged from a sample
STREAM_SAMPLE = 4096
ENDLESS = 1 << 40


@dataclass(frozen=True)
class ConvexProblem:
    """`start_loss` is the loss at zero weights, and `radius` bounds the optimum's norm."""

    smoothness: Smoothness
    start_loss: float
    radius: float | None


def convex_problem(model: Linear, splits: Splits, l2: float, l1: float) -> ConvexProblem:
    train, spec = splits.train, splits.spec
    if isinstance(train, SparseSplit):
        rows, targets = train.matrix(), train.targets[train.members]
    else:
        count = min(train.size or STREAM_SAMPLE, SAMPLE_NUMBERS // spec.features("linear") + 1)
        sample, _ = train.reader(Order(train.size or 1, 0), 0).take(count)
        inputs, targets, _ = prepare(sample, spec, torch.empty(0))
        rows = inputs.reshape(count, -1).numpy()
    smoothness = linear_smoothness(rows, model.loss, l2, model.has_bias)
    if smoothness.worst == 0:  # no feature and no penalty, so no gradient either
        smoothness = replace(smoothness, worst=1.0, whole=1.0)
    if spec.target_scale is not None:
        mean, std = torch.tensor(spec.target_scale, dtype=torch.float64)
        targets = (targets.reshape(len(targets), -1) - mean) / std
    start = math.log(spec.outputs) if spec.classes else float(targets.double().square().mean()) / 2
    # At the optimum, the penalty is at most the objective at zero.
    bounds = [math.sqrt(2 * start / l2)] if l2 else []
    bounds += [start / l1] if l1 else []
    return ConvexProblem(
        replace(smoothness, examples=train.size or ENDLESS), start, min(bounds, default=None)
    )
