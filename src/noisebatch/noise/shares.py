"""Each micro-batch's share of one parameter's gradient, in forms that are cheap to square.

Imagine one copy of the weights for each micro-batch. A share is the gradient of its copy, so the
shares sum to the batch's gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from noisebatch.tensors.norms import flatten_rows, row_norms, widen

# Shares are formed this many numbers at a time, so memory never holds micro-batches × parameters.
BLOCK_ELEMENTS = 1 << 21


class Shares(Protocol):
    def block(self, which: slice) -> Tensor:
        """The shares of some micro-batches, stacked."""

    def total(self) -> Tensor:
        """The sum of all shares: the gradient."""

    def norms(self) -> Tensor:
        """Each share's norm."""


def _blocks(count: int, elements: int) -> Iterator[slice]:
    step = max(1, BLOCK_ELEMENTS // max(elements, 1))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def _row_sum(stacked: Tensor) -> Tensor:
    """`stacked.sum(0)`, which for a channels-last weight would be slow and change the layout."""
    if stacked.is_contiguous():
        return stacked.sum(0)
    total = torch.empty_like(stacked[0])
    torch.sum(flatten_rows(stacked), 0, out=flatten_rows(total[None])[0])
    return total


class Stacked:
    """Shares that are small enough to hold whole."""

    def __init__(self, stacked: Tensor) -> None:
        self.stacked = stacked

    def block(self, which: slice) -> Tensor:
        return self.stacked[which]

    def total(self) -> Tensor:
        return _row_sum(self.stacked)

    def norms(self) -> Tensor:
        return row_norms(self.stacked)


class Blockwise:
    """Shares that are formed a block at a time. One sweep gives the total and the norms."""

    def __init__(self, block: Callable[[slice], Tensor], count: int, elements: int) -> None:
        self.block = block
        self._slices = list(_blocks(count, elements))

    @cached_property
    def _sweep(self) -> tuple[Tensor, Tensor]:
        blocks = (widen(self.block(which)) for which in self._slices)
        total, norms = _row_sum(block := next(blocks)), [row_norms(block)]
        for block in blocks:
            total += _row_sum(block)
            norms.append(row_norms(block))
        return total, torch.cat(norms)

    def total(self) -> Tensor:
        return self._sweep[0]

    def norms(self) -> Tensor:
        return self._sweep[1]


def formed(block: Callable[[slice], Tensor], count: int, elements: int) -> Shares:
    """`count` shares of `elements` numbers each, kept whole if they fit in one block."""
    if count * elements <= BLOCK_ELEMENTS:
        return Stacked(widen(block(slice(0, count))))
    return Blockwise(block, count, elements)


class Factored:
    """Shares LᵀR, squared without being formed: ‖LᵀR‖² = Σ (LLᵀ) ∘ (RRᵀ)."""

    def __init__(self, left: Tensor, right: Tensor) -> None:
        self.left, self.right = left, right

    def block(self, which: slice) -> Tensor:
        return self.left[which].mT @ self.right[which]

    def total(self) -> Tensor:
        return self.left.flatten(0, 1).T @ self.right.flatten(0, 1)

    def norms(self) -> Tensor:
        left, right = widen(self.left), widen(self.right)
        grams = torch.bmm(left, left.mT).mul_(torch.bmm(right, right.mT))
        return grams.sum((1, 2)).clamp_(min=0).sqrt_()


def outer_products(left: Tensor, right: Tensor) -> Shares:
    """Shares LᵀR from factors shaped (micro-batches, rows, width), in the cheaper form."""
    shares = Factored(left, right)
    count, rows, height = left.shape
    width = right.shape[2]
    # Writing, summing and squaring one number of a share costs about as much as 16 products.
    if rows * rows * (height + width) <= 16 * height * width:
        return shares
    return formed(shares.block, count, height * width)


def norms_of_sum(parts: Sequence[Shares], count: int, elements: int) -> Tensor:
    """Norms where a parameter was used more than once: add first, then square."""
    if len(parts) == 1:
        return parts[0].norms()
    factored = [part for part in parts if isinstance(part, Factored)]
    if len(factored) == len(parts) and not factored[0].left.is_mps:
        # The parts may nearly cancel, which float32 Gram matrices cannot resolve.
        left = torch.cat([part.left for part in factored], 1)
        right = torch.cat([part.right for part in factored], 1)
        return outer_products(left.double(), right.double()).norms().to(widen(left).dtype)

    def block(which: slice) -> Tensor:
        first, *others = (widen(part.block(which)) for part in parts)
        return sum(others, first)

    return torch.cat([row_norms(block(which)) for which in _blocks(count, elements)])
