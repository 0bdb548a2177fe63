"""The sums behind a reading, and the formulas that turn them into one."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from noisebatch.noise.reading import Reading


@dataclass(frozen=True)
class Tally:
    """Sums over micro-batches. Tallies add across chunks, loader batches and ranks.

    Micro-batch i has weight w_i in the loss and share s_i = w_i g_i of the gradient.
    """

    squares: Tensor  # Σ ‖s_i‖² / w_i, one entry for each parameter
    totals: Tensor  # Σ w_i, the micro-batches that have any weight, and the examples

    @classmethod
    def of(cls, share_norms: Tensor, weights: Tensor | list[float], examples: int) -> "Tally":
        """From ‖s_i‖, shaped (parameters, micro-batches), and w_i."""
        if isinstance(weights, list):
            known = [*(1 / w for w in weights), sum(weights), len(weights), examples]
            values = torch.tensor(known, dtype=share_norms.dtype, device="cpu")
            values = values.to(share_norms.device, non_blocking=True)
            inverse, totals = values[:-3], values[-3:]
        else:
            counted = weights > 0
            inverse = torch.where(counted, weights.reciprocal(), 0)
            totals = torch.stack([weights.sum(), counted.sum(), weights.new_full((), examples)])
        return cls((share_norms.square() * inverse).sum(1), totals)

    @property
    def weight(self) -> Tensor:
        return self.totals[0]

    def normalized(self) -> "Tally":
        """The tally after the gradient has been divided by the total weight."""
        totals = torch.cat([self.totals[:1] / self.weight, self.totals[1:]])
        return Tally(self.squares / self.weight, totals)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.squares + other.squares.to(self.squares),
            self.totals + other.totals.to(self.totals),
        )

    def pooled(self, factor: float) -> "Tally":
        """The tally of `factor` times the sum of all ranks' gradients."""
        sums = torch.cat([self.squares, self.totals])
        sums[:-2] *= factor
        torch.distributed.all_reduce(sums)
        return Tally(sums[:-3], sums[-3:])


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
