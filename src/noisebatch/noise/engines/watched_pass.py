"""One forward and backward pass, turned into a tally by whichever engine each parameter needs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from noisebatch.noise.engines.one_pass import OnePass
from noisebatch.noise.engines.replay import replay
from noisebatch.noise.layout.axes import BatchLayout
from noisebatch.noise.tally import Tally
from noisebatch.tensors.norms import stack_or_zeros
from noisebatch.tensors.partition import Partition
from noisebatch.tensors.sandbox import Losses


@dataclass
class WatchedPass:
    """`given` holds the micro-batches' weights, if the user has given any."""

    model: nn.Module
    parameters: list[Tensor]
    batch: Any
    losses: Losses
    layout: BatchLayout
    split: Partition
    listener: OnePass
    given: Tensor | None
    factors: tuple[float, Tensor | float] | None = None

    def begin_backward(
        self, fraction: float = 1.0, coefficient: Tensor | float | None = None
    ) -> None:
        self.factors = fraction, (fraction if coefficient is None else coefficient)
        self.listener.listen()

    def tally(self, fraction: float, coefficient: Tensor | float) -> Tally:
        """The sums of a pass that has ended."""
        split, listener = self.split, self.listener
        heard = [listener.norms.get(parameter) for parameter in self.parameters]
        norms = stack_or_zeros(heard, self.parameters[0], len(split))
        weights: Tensor | list[float] = [fraction * size / split.examples for size in split.sizes]
        if self.given is not None:
            weights = torch.nan_to_num(self.given / self.given.sum()).to(norms) * fraction
        tally = Tally.of(norms, weights, split.examples, coefficient)
        missed = {p: slot for slot, p in enumerate(self.parameters) if p in listener.missed}
        if missed:
            arguments = self.losses, self.batch, self.layout, split, self.given
            found = replay(self.model, list(missed), *arguments)
            for (parameter, slot), variance, square in zip(missed.items(), *found, strict=True):
                # The spread within the pass comes from the replay, its mean from the real gradient.
                square = listener.missed_squares.get(parameter, coefficient**2 * square)
                total = (coefficient**2 * variance + square) / fraction
                tally.squares[slot] = torch.where(torch.as_tensor(coefficient > 0), total, 0)
        return tally
