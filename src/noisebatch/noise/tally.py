"""The sums behind a reading, and the formulas that turn them into one."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from noisebatch.noise.reading import Reading


def widen(tensor: Tensor) -> Tensor:
    """Sixteen bits are too few for sums of squares."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def squared_norm(tensor: Tensor) -> Tensor:
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    flat = widen(tensor).reshape(-1)
    return torch.dot(flat, flat)


@dataclass(frozen=True)
class Tally:
    """Sums over micro-batches. Tallies add across chunks, loader batches and ranks.

    Micro-batch i has weight w_i in the loss and share s_i = w_i g_i of the gradient.
    """

    squares: Tensor  # Σ ‖s_i‖² / w_i, one entry for each parameter
    weight: Tensor  # Σ w_i
    counts: Tensor  # micro-batches that have any weight, and examples

    @classmethod
    def of(cls, share_squares: Tensor, weights: Tensor, examples: int) -> "Tally":
        """From ‖s_i‖², shaped (parameters, micro-batches), and w_i."""
        counted = weights > 0
        inverse = torch.where(counted, weights.reciprocal(), 0)
        counts = torch.stack([counted.sum(), weights.new_full((), examples, dtype=torch.long)])
        return cls((share_squares * inverse).sum(1), weights.sum(), counts)

    def normalized(self) -> "Tally":
        """The tally after the gradient has been divided by the total weight."""
        return replace(self, squares=self.squares / self.weight, weight=self.weight / self.weight)

    def __add__(self, other: "Tally") -> "Tally":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Tally(*(ours + theirs.to(ours) for ours, theirs in pairs))

    def averaged_over_ranks(self) -> "Tally":
        """The tally of the gradient that DDP leaves: the mean of the ranks' own."""
        sums = torch.cat([self.squares, self.weight[None], self.counts.to(self.weight)])
        torch.distributed.all_reduce(sums)
        means = sums[:-2] / torch.distributed.get_world_size()
        return Tally(means[:-1], means[-1], sums[-2:].long())


def reading_from_sums(
    *,
    squares: float,
    sum_square: float,
    weight: float,
    mean_square: float,
    micro_batches: int,
    examples: int,
    population: int | None,
    calibration: float = 1.0,
) -> Reading:
    """Apply the formulas of `Reading`.

    `sum_square` is ‖Σ s_i‖². `mean_square` is ‖ḡ‖², which also holds the terms that are common
    to all micro-batches.
    """
    if micro_batches < 2:
        return Reading(math.sqrt(mean_square), 0.0, math.nan, math.nan, examples, micro_batches)
    variance = calibration * (squares - sum_square / weight) / weight
    if variance < 0:  # rounding, when the micro-batches agree
        variance = 0.0
    example_variance = examples * variance / (micro_batches - 1)
    sampled_part = max(1 / examples - (1 / population if population else 0), 0)
    signal = mean_square - example_variance * sampled_part
    return Reading(
        math.sqrt(mean_square), variance, example_variance, signal, examples, micro_batches
    )
