"""All of one step's numbers, which cross the ranks and reach the host together."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from noisebatch.errors import STOP_SIGNALS
from noisebatch.tensors.device import on_host
from noisebatch.tensors.norms import widen
from noisebatch.tensors.ranks import Pooled, Ranks
from noisebatch.tensors.transfer import upload


class Numbers(NamedTuple):
    """The same on every rank.

    Attributes:
        seconds: by rank 0's clock.
        stop_signal: one that some rank has received, or 0.
    """

    loss: float
    score_sums: list[float]
    seconds: float
    stop_signal: int


class StepMessage:
    """The meter reads through it, so that its sums travel with the rest. Otherwise, `send` it.

    Attributes:
        has_arrived: to receive it now would not leave the device idle.
    """

    def __init__(
        self, ranks: Ranks, loss: Tensor, score_sums: Tensor, seconds: float, stop_signal: int
    ) -> None:
        self.count, self.has_arrived, self._ranks = ranks.count, on_host(loss), ranks
        known = [seconds * ranks.leads, *(stop_signal == each for each in STOP_SIGNALS)]
        self._summed = [score_sums, upload(torch.tensor(known, dtype=torch.float32), loss.device)]
        self._loss = widen(loss).reshape(1)
        self._sent: Pooled | None = None

    def pool(self, summed: Sequence[Tensor], common: Sequence[Tensor]) -> list[list[float]]:
        self._sent = self._ranks.send([*self._summed, *summed], [*common, self._loss])
        self.has_arrived = True
        return self._sent.numbers[len(self._summed) : -1]

    def send(self) -> StepMessage:
        self._sent = self._sent or self._ranks.send(self._summed, [self._loss])
        return self

    def receive(self) -> Numbers:
        assert self._sent is not None
        score_sums, (seconds, *signalled), *_, (loss,) = self._sent.numbers
        numbers = (each for each, ranks in zip(STOP_SIGNALS, signalled, strict=True) if ranks)
        return Numbers(loss, score_sums, seconds, max(numbers, default=0))
