"""One forward and backward pass, turned into a tally by whichever engine each parameter needs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from noisebatch.errors import InputError
from noisebatch.noise.engines.one_pass import OnePass
from noisebatch.noise.engines.replay import replay
from noisebatch.noise.layout.discovery import LOSS, Plan
from noisebatch.noise.layout.loss_weights import WeightedMean
from noisebatch.noise.tally import Tally
from noisebatch.tensors.device import Scale, unscaled
from noisebatch.tensors.norms import stack_or_zeros, widen
from noisebatch.tensors.partition import Partition
from noisebatch.tensors.sandbox import Losses


def micro_batch_weights(example_weights: Tensor, micro_batches: Partition) -> Tensor:
    if example_weights.shape != (micro_batches.examples,):
        shape = tuple(example_weights.shape)
        raise InputError(
            f"weights must have shape ({micro_batches.examples},), one each; got {shape}"
        )
    return micro_batches.stack(widen(example_weights)[:, None]).sum(1)


@dataclass
class WatchedPass:
    """The micro-batches' weights are given by the user, seen in the loss, or else their sizes."""

    model: nn.Module
    parameters: list[Tensor]
    batch: Any
    losses: Losses
    plan: Plan
    micro_batches: Partition
    listener: OnePass
    scale: Scale
    given_weights: Tensor | None
    seen_weights: Tensor | None = None
    weight: Tensor | float | None = None  # of the loss in the step, once the loss has been seen

    def see_loss(self, loss: Tensor, weight: Tensor | float = 1.0) -> None:
        """Call just before backpropagating `weight` times this mean loss."""
        self.weight = weight
        self.listener.listen()
        mean = WeightedMean.inside(loss) if self.given_weights is None else None
        if mean is None or mean.is_plain():
            return
        rows, micro_batches = mean.row_weights(), self.micro_batches
        layout = self.plan.rows.get((LOSS, rows.ndim))
        if len(micro_batches) == 1:
            self.seen_weights = rows.sum()[None]
        elif layout is not None and layout.fits(rows.shape, micro_batches.examples):
            by_example = layout.arrange(rows, rows.ndim, micro_batches.examples)
            self.seen_weights = micro_batches.stack(by_example).sum(1)

    def tally(self, weight: Tensor | float) -> Tally:
        """The sums of a pass that has ended."""
        micro_batches, heard = (
            self.micro_batches,
            [self.listener.norms.get(p) for p in self.parameters],
        )
        norms = stack_or_zeros(heard, self.parameters[0], len(micro_batches))
        found = self.given_weights if self.seen_weights is None else self.seen_weights
        weights: Tensor | list[float]
        if found is None and isinstance(weight, float):
            weights = [weight * size / micro_batches.examples for size in micro_batches.sizes]
        else:
            found = norms.new_tensor(micro_batches.sizes) if found is None else found.to(norms)
            weights = torch.nan_to_num(found / found.sum()) * weight
        tally = Tally.of(norms, weights, micro_batches.examples)
        if slots := [slot for slot, p in enumerate(self.parameters) if p in self.listener.missed]:
            self._replay(slots, tally)
        return Tally(unscaled(tally.squares, self.scale**2), tally.totals)

    def _replay(self, slots: list[int], tally: Tally) -> None:
        missed, weight = [self.parameters[slot] for slot in slots], tally.weight
        variances, mean_squares = replay(
            self.model,
            missed,
            self.losses,
            self.batch,
            self.plan.batch,
            self.micro_batches,
            self.given_weights,
        )
        for slot, parameter, variance, mean_square in zip(
            slots, missed, variances, mean_squares, strict=True
        ):
            # The spread within the pass comes from the replay, its mean from the real gradient.
            if parameter in self.listener.missed_squares:
                mean_square = self.listener.missed_squares[parameter] / weight**2
            tally.squares[slot] = torch.where(weight > 0, weight * (variance + mean_square), 0)
