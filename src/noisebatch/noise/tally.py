"""The sums behind a reading, and the formulas that turn them into one."""

import math
from collections.abc import Sequence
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

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.squares + other.squares.to(self.squares),
            self.totals + other.totals.to(self.totals),
        )


@dataclass(frozen=True)
class Sums:
    """A whole step's tally as plain numbers, with the squared norms of its mean gradient.

    Attributes:
        mean_squares: ‖Σ w_i g_i / Σ w_i‖², for each parameter.
        reported_squares: ‖ḡ‖², which also holds the terms that all micro-batches have in common.
    """

    squares: list[float]
    mean_squares: list[float]
    reported_squares: list[float]
    weight: float
    micro_batches: int
    examples: int
    population: int | None

    def reading(self, slots: Sequence[int], calibration: float = 1.0) -> Reading:
        """Apply the formulas of `Reading` to some of the parameters."""
        squares, mean_square, reported = (
            sum(column[slot] for slot in slots)
            for column in (self.squares, self.mean_squares, self.reported_squares)
        )
        size, count = self.examples, self.micro_batches
        if count < 2:
            return Reading(math.sqrt(reported), 0.0, math.nan, math.nan, size, count)
        variance = calibration * (squares / self.weight - mean_square)
        if variance < 0:  # rounding, when the micro-batches agree
            variance = 0.0
        example_variance = size * variance / (count - 1)
        sampled_part = max(1 / size - (1 / self.population if self.population else 0), 0)
        signal = reported - example_variance * sampled_part
        return Reading(math.sqrt(reported), variance, example_variance, signal, size, count)
