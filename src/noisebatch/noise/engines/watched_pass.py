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
from noisebatch.noise.tally import Tally, spread_within
from noisebatch.tensors.device import Scale, unscaled
from noisebatch.tensors.norms import stack_or_zeros, widen
from noisebatch.tensors.partition import Partition
from noisebatch.tensors.sandbox import Losses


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
        self, loss: Tensor, fraction: float = 1.0, coefficient: Tensor | float | None = None
    ) -> None:
        """`loss` is `coefficient` times the mean loss of this `fraction` of the step, scaled."""
        self._layout = next(iter(self.counts))
        if self.listener.interceptor.tapper.met_unknown and loss.requires_grad:
            self._find_layouts(loss)
        examples = self.counts[self._layout]
        split = Partition(examples, self.micro_batch_for(examples))
        self.listener.listen(split, take_shares=len(split) > 1 and self.replayed is None)
        self.loss, self._fraction = loss.detach().reshape(()), fraction
        self._coefficient = fraction if coefficient is None else coefficient

    def _find_layouts(self, loss: Tensor) -> None:
        examples = self.planner.search(self.model, loss, list(self.counts.values()))
        if examples is not None:
            self.counts = {each: count for each, count in self.counts.items() if count == examples}
            self._layout = next(iter(self.counts))
            if self.replayed is None or len(self.counts) == 1:
                self.planner.settle(self.form, self._layout)

    def tally(self, scale: Scale, coupled: bool) -> Tally:
        assert self.loss is not None
        listener, parameters, fraction = self.listener, self.inventory.parameters, self._fraction
        split, like = (
            listener.split,
            self.loss if not listener.arrived else next(iter(listener.arrived.values())),
        )
        whole = stack_or_zeros([listener.arrived.get(p) for p in parameters], like).square()
        within = gaps = torch.zeros_like(whole)
        counted: Tensor | int = len(split)
        if len(split) > 1:
            given = self._given_weights(split)
            if given is None:
                counts = whole.new_tensor([fraction * n / split.examples for n in split.sizes])
            else:
                counts = torch.nan_to_num(given / given.sum()).to(whole) * fraction
                counted = (counts > 0).sum()
            if self.replayed is None:
                within, gaps = self._from_taps(whole, counts)
            else:
                within = self._from_replay(given) * self._coefficient**2 / fraction
                within = torch.where(whole.new_zeros(()) + self._coefficient > 0, within, 0)
        squares = unscaled(
            torch.cat([within.to(whole), whole / fraction, gaps / fraction]), scale**2
        )
        loss = unscaled(widen(self.loss), scale)
        if isinstance(self._coefficient, Tensor):  # a mean over nothing is NaN
            loss = torch.where(self._coefficient > 0, loss, 0)
        return Tally.of(
            squares, fraction, counted, 1, split.examples, self._coefficient, loss, coupled
        )

    def _from_taps(self, whole: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """The spread of the shares, and how far their sum falls short of the gradient."""
        listener, parameters = self.listener, self.inventory.parameters
        norms = stack_or_zeros([listener.norms.get(p) for p in parameters], whole, len(counts))
        totals = stack_or_zeros([listener.totals.get(p) for p in parameters], whole)
        gaps = (whole - totals.square()).abs_()
        if listener.penalized:
            explained = [p in listener.penalized and p in listener.norms for p in parameters]
            gaps.masked_fill_(torch.tensor(explained, device=gaps.device), 0)
        return spread_within(norms, totals, counts), gaps

    def _from_replay(self, given: Tensor | None) -> Tensor:
        assert self.replayed is not None and self.loss is not None
        (batch, losses), model, layout = self.replayed, self.model, self._layout
        if len(self.counts) > 1:  # the graph tells the number of examples, but not their axis
            alike = (each for each, count in self.counts.items() if count == self.counts[layout])
            layout = next((e for e in alike if not order_matters(model, losses, batch, e)), layout)
            self.planner.settle(self.form, layout)
        parameters, split = self.inventory.parameters, self.listener.split
        loss = self.loss / self._coefficient
        return replay(model, parameters, losses, batch, layout, split, given, loss)

    def _given_weights(self, split: Partition) -> Tensor | None:
        if self.example_weights is None:
            return None
        if (shape := tuple(self.example_weights.shape)) != (split.examples,):
            raise InputError(f"weights must have shape ({split.examples},), one each; got {shape}")
        return split.stack(widen(self.example_weights)[:, None]).sum(1)
