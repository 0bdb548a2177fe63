"""What came of a finished run."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from noisebatch.training.health.trend import Trend
from noisebatch.training.learner import Learner
from noisebatch.training.scores import Accuracy, RootMeanSquare
from noisebatch.training.task import ClassLoss

SAMPLE, BATCH = 8192, 256  # examples
LEAST_GAIN = 0.01


class Verdict(NamedTuple):
    """`outcome` is `learned`, `overfitted`, `collapsed`, `learned_nothing` or `diverged`."""

    outcome: str
    reason: str | None = None

    @property
    def has_failed(self) -> bool:
        return self.outcome not in ("learned", "overfitted")


def judge(learner: Learner, held_out: dict[str, float], trend: Trend, first_loss: float) -> Verdict:
    if collapse := trend.collapse(first_loss):
        fall = "the training loss fell to {:.3g}, and rose again to {:.3g}".format(*collapse)
        return Verdict("collapsed", f"{fall}. Lower optimizer.lr, or set it to auto")
    if constant := _as_a_constant(learner, held_out):
        change = "Try experiment=auto or a longer budget, and check the data"
        return Verdict("learned_nothing", f"it does no better than {constant}. {change}")
    if trend.overfits(first_loss):
        rise = f"from {trend.lowest_validation:.3g} to {trend.last_validation:.3g}"
        return Verdict("overfitted", f"the validation loss rose {rise} as it trained on")
    return Verdict("learned")


def _as_a_constant(learner: Learner, held_out: dict[str, float]) -> str | None:
    """The constant prediction, in words, if it is as good. Only the usual metrics can tell."""
    task, split = learner.task, "val" if "val_loss" in held_out else "test"
    if f"{split}_loss" not in held_out or not isinstance(task.score, Accuracy | RootMeanSquare):
        return None
    batches = learner.data.in_order(split, BATCH, torch.empty(0), SAMPLE)
    rows = [batch.targets for batch in batches]
    figure = held_out[f"{split}_{task.metric_name}"]
    if not rows:
        return None
    if isinstance(task.score, RootMeanSquare):
        spread = _spread(rows)
        is_as_good = spread > 0 and figure >= (1 - LEAST_GAIN) * spread
        return f"always predicting the mean (rmse {spread:.4g})" if is_as_good else None
    labels = torch.cat([each.flatten() for each in rows])
    if labels.is_floating_point():  # rows of soft or separate labels
        return None
    counts = (labels if task.spec.signed else labels[labels >= 0]).unique(return_counts=True)[1]
    if len(counts) < 2:
        return None
    shares = counts / counts.sum()
    commonest, entropy = shares.max().item(), -(shares * shares.log()).sum().item()
    doubt = 2 * math.sqrt(commonest * (1 - commonest) / max(counts.sum().item(), 100))
    # A rare class may never be the likeliest, though the loss shows that it was learnt.
    ranks = isinstance(task.criterion, ClassLoss)
    ranks = ranks and held_out[f"{split}_loss"] < (1 - LEAST_GAIN) * entropy
    is_as_good = figure <= commonest + doubt and not ranks
    return f"always naming the commonest class ({commonest:.1%})" if is_as_good else None


def _spread(rows: list[Tensor]) -> float:
    """The RMS around each output's mean, or around one mean where their number varies."""
    if len({each.shape[1:] for each in rows}) > 1:
        rows = [each.flatten() for each in rows]
    return float(torch.cat(rows).double().var(0, correction=0).mean().sqrt())
