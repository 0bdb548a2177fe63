"""Metrics as two sums, which add up over batches and ranks without a wait for the device."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchmetrics import Metric

from noisebatch.errors import InputError
from noisebatch.tensors.norms import widen
from noisebatch.tensors.transfer import constant


class Score(ABC):
    higher_is_better: bool | None = None

    def __init__(self) -> None:
        self._sums: Tensor | None = None

    @abstractmethod
    def update(self, outputs: Any, targets: Tensor) -> None: ...

    def sums(self) -> Tensor:
        """A total and a count, of all that was seen since the last reset."""
        return torch.zeros(2) if self._sums is None else self._sums

    def value(self, total: float, count: float) -> float:
        return total / count if count else math.nan

    def reset(self) -> None:
        self._sums = None

    def _add(self, sums: Tensor) -> None:
        self._sums = sums if self._sums is None else self._sums + sums


class Accuracy(Score):
    """The part of targets predicted rightly.

    Args:
        one_of_many: a row of targets is one-hot or soft, and not a row of separate labels.
    """

    higher_is_better = True

    def __init__(self, ignored: int, threshold: float, one_of_many: bool) -> None:
        super().__init__()
        self._ignored, self._threshold, self._one_of_many = ignored, threshold, one_of_many

    def update(self, outputs: Tensor, targets: Tensor) -> None:
        if outputs.shape != targets.shape:
            predicted = outputs.argmax(1)
        elif self._one_of_many:
            predicted, targets = outputs.argmax(1), targets.argmax(1)
        else:
            predicted = outputs > self._threshold
            targets = targets.round() if targets.is_floating_point() else targets
        counted = targets != self._ignored
        self._add(torch.stack([(predicted == targets) & counted, counted]).reshape(2, -1).sum(1))


class RootMeanSquare(Score):
    higher_is_better = False

    def update(self, outputs: Tensor, targets: Tensor) -> None:
        if outputs.shape != targets.shape:
            shapes = f"{tuple(outputs.shape)} and {tuple(targets.shape)}"
            raise ValueError(f"outputs and targets must have the same shape, not {shapes}")
        total = functional.mse_loss(outputs, targets.to(outputs.dtype), reduction="sum")
        self._add(torch.stack([total, constant(targets.numel(), total)]))

    def value(self, total: float, count: float) -> float:
        return math.sqrt(super().value(total, count))


class OwnMetric(Score):
    """A torchmetrics metric. It asks the other ranks itself, so each gives the same value."""

    def __init__(self, metric: Metric) -> None:
        self.metric, self.higher_is_better = metric, metric.higher_is_better

    def update(self, outputs: Any, targets: Tensor) -> None:
        self.metric.update(outputs, targets)

    def sums(self) -> Tensor:
        if (value := widen(self.metric.compute())).numel() != 1:
            raise InputError("metric: it must give one number")
        return torch.stack([value.reshape(()), constant(1, value)])

    def reset(self) -> None:
        self.metric.reset()
