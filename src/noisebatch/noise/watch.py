"""One forward and backward pass, turned into a tally by whichever engine each parameter needs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from noisebatch.errors import InputError
from noisebatch.noise.loss_weights import WeightedMean
from noisebatch.noise.one_pass import OnePass
from noisebatch.noise.probe import LOSS, Plan
from noisebatch.noise.replay import replay
from noisebatch.noise.tally import Tally
from noisebatch.tensors.groups import Groups
from noisebatch.tensors.norms import stack_or_zeros, widen
from noisebatch.tensors.sandbox import Losses


def group_weights(example_weights: Tensor, groups: Groups) -> Tensor:
    if example_weights.shape != (groups.examples,):
        shape = tuple(example_weights.shape)
        raise InputError(f"weights must have shape ({groups.examples},), one each; got {shape}")
    return groups.stack(widen(example_weights)[:, None]).sum(1)


@dataclass
class WatchedPass:
    """The micro-batches' weights are given by the user, seen in the loss, or else their sizes."""

    model: nn.Module
    parameters: list[Tensor]
    batch: Any
    losses: Losses
    plan: Plan
    groups: Groups
    listener: OnePass
    scale: Tensor | float
    given_weights: Tensor | None
    seen_weights: Tensor | None = None

    @property
    def missed_slots(self) -> list[int]:
        return [slot for slot, p in enumerate(self.parameters) if p in self.listener.missed]

    def see_loss(self, loss: Tensor) -> None:
        self.listener.listening = True
        mean = WeightedMean.inside(loss) if self.given_weights is None else None
        if mean is None or mean.is_plain():
            return
        rows, groups = mean.row_weights(), self.groups
        layout = self.plan.rows.get((LOSS, rows.ndim))
        if len(groups) == 1:
            self.seen_weights = rows.sum()[None]
        elif layout is not None and layout.fits(rows.shape, groups.examples):
            by_example = layout.arrange(rows, rows.ndim, groups.examples)
            self.seen_weights = groups.stack(by_example).sum(1)

    def tally(self, weight: Tensor | float) -> Tally:
        """End the pass, which backpropagated `weight` times its mean loss."""
        self.listener.close()
        groups, heard = self.groups, [self.listener.norms.get(p) for p in self.parameters]
        norms = stack_or_zeros(heard, self.parameters[0], len(groups))
        found = self.given_weights if self.seen_weights is None else self.seen_weights
        weights: Tensor | list[float]
        if found is None and isinstance(weight, float):
            weights = [weight * size / groups.examples for size in groups.sizes]
        else:
            found = norms.new_tensor(groups.sizes) if found is None else found.to(norms)
            weights = torch.nan_to_num(found / found.sum()) * weight
        tally = Tally.of(norms, weights, groups.examples)
        if slots := self.missed_slots:
            self._replay(slots, tally)
        if isinstance(self.scale, Tensor) or self.scale != 1:
            tally.squares.div_(self.scale**2)
        return tally

    def _replay(self, slots: list[int], tally: Tally) -> None:
        missed, weight = [self.parameters[slot] for slot in slots], tally.weight
        variances, mean_squares = replay(
            self.model,
            missed,
            self.losses,
            self.batch,
            self.plan.batch,
            self.groups,
            self.given_weights,
        )
        for slot, parameter, variance, mean_square in zip(
            slots, missed, variances, mean_squares, strict=True
        ):
            # The spread within the pass comes from the replay, its mean from the real gradient.
            if parameter in self.listener.missed_squares:
                mean_square = self.listener.missed_squares[parameter] / weight**2
            tally.squares[slot] = torch.where(weight > 0, weight * (variance + mean_square), 0)
