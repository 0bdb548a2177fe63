"""One forward and backward pass, turned into a tally."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from noisebatch.errors import InputError
from noisebatch.noise.engines.one_pass import OnePass
from noisebatch.noise.engines.replay import order_matters, replay
from noisebatch.noise.inventory import Inventory
from noisebatch.noise.layout.axes import BatchLayout
from noisebatch.noise.layout.planner import Planner
from noisebatch.noise.tally import Tally
from noisebatch.tensors.device import Scale, unscaled
from noisebatch.tensors.norms import widen
from noisebatch.tensors.partition import Partition
from noisebatch.tensors.sandbox import Losses
from noisebatch.tensors.transfer import constant


@dataclass
class WatchedPass:
    """Call `begin_backward` between its two halves, and `tally` after it has been closed.

    Attributes:
        counts: the examples in the batch, under each layout that it may have.
        micro_batch_for: the micro-batch for so many examples.
        replayed: for the loop engine, a copy of the batch and the way to its losses.
    """

    model: nn.Module
    inventory: Inventory
    planner: Planner
    listener: OnePass
    form: tuple[int, ...]
    counts: dict[BatchLayout, int]
    micro_batch_for: Callable[[int], int]
    replayed: tuple[Any, Losses] | None
    example_weights: Tensor | None
    loss: Tensor | None = None

    def begin_backward(
        self,
        loss: Tensor,
        fraction: float = 1.0,
        coefficient: Tensor | float | None = None,
        scale: Scale = 1.0,
    ) -> None:
        """`loss` is `coefficient` times the mean loss of this `fraction` of the step, scaled."""
        if self.listener.is_tapping and loss.requires_grad:
            self._find_layouts(loss)
        examples = self.counts[self._layout]
        split = Partition(examples, self.micro_batch_for(examples))
        self.loss, self._fraction, self._scale = loss.detach().reshape(()), fraction, scale
        self._given = self._given_weights(split) if len(split) > 1 else None
        self._takes_shares = len(split) > 1 and self.replayed is None
        self.listener.listen(split, self._takes_shares, self._factors(split, widen(self.loss)))
        self._coefficient = fraction if coefficient is None else coefficient

    @property
    def _layout(self) -> BatchLayout:
        return next(iter(self.counts))

    def _find_layouts(self, loss: Tensor) -> None:
        counts, interceptor = list(self.counts.values()), self.listener.interceptor
        if not interceptor.tapper.met_unknown and len(set(counts)) == 1:
            return
        examples = self.planner.search(self.model, loss, counts, interceptor.caches.values())
        if examples is not None:
            self.counts = {each: count for each, count in self.counts.items() if count == examples}
            self.planner.settle(self.form, list(self.counts))

    def tally(self, coupled: bool) -> Tally:
        assert self.loss is not None
        scale = self._scale
        split, coefficient, fraction = self.listener.split, self._coefficient, self._fraction
        given, squares = self._given, self.listener.sizes.norms(self.inventory.parameters).square()
        if self._takes_shares:
            rows = ((len(split) / fraction,), (1 / fraction,), (1 / fraction,))
            squares *= constant(rows, squares)
        else:
            squares = (squares[2] / fraction).repeat(3, 1)
        if self.replayed is not None and len(split) > 1:
            spread = self._from_replay(given) * coefficient**2 / fraction
            squares[0] += torch.where(spread.new_zeros(()) + coefficient > 0, spread, 0)
        loss = unscaled(widen(self.loss), scale)
        if isinstance(coefficient, Tensor):  # a mean over nothing is NaN
            loss = torch.where(coefficient > 0, loss, 0)
        sizes = fraction, len(split) if given is None else (given > 0).sum(), 1, split.examples
        return Tally.of(unscaled(squares.view(-1), scale**2), *sizes, coefficient, loss, coupled)

    def _factors(self, split: Partition, like: Tensor) -> Tensor | None:
        """What makes each share's square count as that of an even one. None if all are."""
        if (counts := self._given) is not None:
            return torch.where(counts > 0, counts.sum() / counts / len(split), 0).sqrt().to(like)
        if not split.examples % split.size:
            return None
        return constant(tuple((split.examples / n / len(split)) ** 0.5 for n in split.sizes), like)

    def _from_replay(self, given: Tensor | None) -> Tensor:
        assert self.replayed is not None and self.loss is not None
        (batch, losses), model, layout = self.replayed, self.model, self._layout
        if len(self.counts) > 1:  # the graph tells the number of examples, but not their axis
            alike = (each for each, count in self.counts.items() if count == self.counts[layout])
            layout = next((e for e in alike if not order_matters(model, losses, batch, e)), layout)
            self.planner.settle(self.form, [layout])
        parameters, split = self.inventory.parameters, self.listener.split
        loss = self.loss / self._coefficient
        return replay(model, parameters, losses, batch, layout, split, given, loss)

    def _given_weights(self, split: Partition) -> Tensor | None:
        if self.example_weights is None:
            return None
        if (shape := tuple(self.example_weights.shape)) != (split.examples,):
            raise InputError(f"weights must have shape ({split.examples},), one each; got {shape}")
        return split.stack(widen(self.example_weights)[:, None]).sum(1)
