"""The sums behind a reading, and the formulas that turn them into one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from noisebatch.noise.reading import Reading


@dataclass(frozen=True)
class Tally:
    """Sums over micro-batches. Tallies add across chunks, loader batches and ranks.

    Micro-batch i has share s_i of the gradient, and counts for w_i: by default, for its examples.
    """

    squares: Tensor  # Σ ‖s_i‖² / w_i, one entry for each parameter
    totals: Tensor  # Σ w_i, the micro-batches that count, the examples, and the losses' weights

    @classmethod
    def of(cls, norms: Tensor, counts: Tensor | list[float], examples: int, weight: Any) -> "Tally":
        """From ‖s_i‖, shaped (parameters, micro-batches), w_i, and the weight of their loss."""
        counts = torch.as_tensor(counts, dtype=norms.dtype).to(norms.device, non_blocking=True)
        counted, zero = counts > 0, norms.new_zeros(())
        totals = torch.stack([counts.sum(), counted.sum(), zero + examples, zero + weight])
        return cls((norms.square() * torch.where(counted, 1 / counts, 0)).sum(1), totals)

    def __add__(self, other: "Tally") -> "Tally":
        squares, totals = other.squares.to(self.squares), other.totals.to(self.totals)
        return Tally(self.squares + squares, self.totals + totals)


@dataclass(frozen=True)
class Sums:
    """A whole step's tally as plain numbers, with the squared norms of its mean gradient.

    Attributes:
        squares, mean_squares: Σ w_i ‖g_i‖² and ‖Σ w_i g_i‖², for each parameter.
        reported_squares: ‖ḡ‖², which also holds the terms that all micro-batches have in common.
    """

    squares: list[float]
    mean_squares: list[float]
    reported_squares: list[float]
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
        variance = calibration * (squares - mean_square)
        if variance < 0:  # rounding, when the micro-batches agree
            variance = 0.0
        example_variance = size * variance / (count - 1)
        sampled_part = max(1 / size - (1 / self.population if self.population else 0), 0)
        signal = reported - example_variance * sampled_part
        return Reading(math.sqrt(reported), variance, example_variance, signal, size, count)
