"""The sums behind a reading, and the formulas that turn them into one."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from noisebatch.noise.reading import Reading
from noisebatch.tensors.transfer import constant

# Shares must add up to the gradient this closely, in squares; 16-bit rounding stays below it.
MISMATCH = 0.02
NEGLIGIBLE = 1e-5  # of the whole gradient's square


@dataclass(frozen=True)
class Tally:
    """Sums over passes. Tallies add across chunks, loader batches and ranks.

    A pass has the gradient g and counts for W. Its micro-batch i has the share s_i and counts for
    w_i: by default, for its examples.

    Attributes:
        squares: three rows, with a column for each parameter: Σ ‖s_i‖² / w_i, ‖Σ s_i‖² / W and
            ‖g‖² / W. The last two differ where some of the gradient has passed no tap.
        totals: Σ W, the micro-batches that count, the passes, the examples, the losses' weights,
            the losses, and the passes that couple their examples.
    """

    squares: Tensor
    totals: Tensor

    @classmethod
    def of(cls, squares: Tensor, *totals: Any) -> Tally:
        parts = [t.to(squares) if isinstance(t, Tensor) else constant(t, squares) for t in totals]
        return cls(squares, torch.stack(parts))

    def __add__(self, other: Tally) -> Tally:
        squares, totals = other.squares.to(self.squares), other.totals.to(self.totals)
        return Tally(self.squares + squares, self.totals + totals)


@dataclass(frozen=True)
class Sums:
    """A whole step's tally as plain numbers. Each list has one for each parameter.

    Attributes:
        within, between: the parts of σ̂² that lie inside the passes and among them.
        means: ‖ḡ‖² of what varies among the examples.
        reported: ‖ḡ‖², which also holds the terms that all examples have in common.
        unread: the parameters whose shares were not all seen.
    """

    within: list[float]
    between: list[float]
    means: list[float]
    reported: list[float]
    unread: frozenset[int]
    micro_batches: int
    passes: int
    examples: int

    @classmethod
    def of(
        cls,
        squares: list[float],
        totals: list[float],
        norms: Sequence[list[float]],
        divisor: float | None,
        penalized: Container[int],
    ) -> Sums:
        """From a tally's numbers, and the norms of the two mean gradients.

        Args:
            norms: times the losses' weight and `divisor`, if that is given. Any that is empty is
                taken from the one pass.
            penalized: the parameters whose gradient has a part that all examples have in common.
        """
        counts, micro_batches, passes, examples, weight, *_ = totals
        weight, size = weight if weight > 0 else math.nan, len(squares) // 3
        factor, divisor = counts / weight**2, weight * divisor if divisor else 1
        shares, sums, whole = squares[:size], squares[size : 2 * size], squares[2 * size :]
        means, reported = (
            [(n / divisor) * (n / divisor) for n in column] or [factor * each for each in whole]
            for column in norms
        )
        floor = NEGLIGIBLE * sum(whole)
        unread = frozenset(
            slot
            for slot, (share, total, square) in enumerate(zip(shares, sums, whole, strict=True))
            if (abs(square - total) > max(MISMATCH * share, floor) and slot not in penalized)
            or (square > 0 and not share)
        )
        within = [factor * (share - total) for share, total in zip(shares, sums, strict=True)]
        pairs = zip(whole, means, strict=True)
        between = [factor * w - mean for w, mean in pairs] if passes > 1 else [0.0] * size
        sizes = map(round, (micro_batches, passes, examples))
        return cls(within, between, means, reported, unread, *sizes)

    def by_shares(self) -> list[float]:
        """Each parameter's S, from its micro-batches."""
        factor = self.examples / (self.micro_batches - 1)
        return [factor * (a + b) for a, b in zip(self.within, self.between, strict=True)]

    def by_passes(self) -> list[float]:
        """Each parameter's S, from whole passes alone."""
        return [self.examples / (self.passes - 1) * each for each in self.between]

    def reading(
        self, variances: list[float] | None, slots: Sequence[int], population: int | None
    ) -> Reading:
        """Apply the formulas of `Reading` to some of the parameters, given each one's S."""
        size, count = self.examples, self.micro_batches
        reported = sum(self.reported[slot] for slot in slots)
        if variances is None:
            return Reading(math.sqrt(reported), 0.0, math.nan, math.nan, size, count)
        variance = sum(variances[slot] for slot in slots)
        if variance < 0:  # rounding, when the micro-batches agree
            variance = 0.0
        signal = reported - variance * max(1 / size - (1 / population if population else 0), 0)
        spread = variance * (count - 1) / size
        return Reading(math.sqrt(reported), spread, variance, signal, size, count)
