"""Each micro-batch's share of one weight's gradient, in forms that are cheap to square.

Imagine one copy of the weights for each micro-batch. A share is the gradient of its copy, so the
shares sum to the batch's gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from noisebatch.tensors.device import on_host
from noisebatch.tensors.norms import row_norms, small_size, wide_sum, widen

# Shares are formed this many numbers at a time, so memory never holds micro-batches × parameters.
BLOCK_ELEMENTS = 1 << 21  # suits a CPU's cache
ACCELERATOR_BLOCKS = 64  # of those make one of an accelerator's


class Shares(Protocol):
    def block(self, which: slice) -> Tensor:
        """The shares of some micro-batches, stacked."""

    def total(self) -> Tensor:
        """The sum of all shares: the gradient."""

    def norms(self) -> Tensor:
        """Each share's norm."""


def block_size(beside: Tensor) -> int:
    return BLOCK_ELEMENTS if on_host(beside) else BLOCK_ELEMENTS * ACCELERATOR_BLOCKS


def blocks(count: int, elements: int, beside: Tensor) -> Iterator[slice]:
    step = max(1, block_size(beside) // max(elements, 1))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def _row_sum(stacked: Tensor) -> Tensor:
    """`stacked.sum(0)`, which for a channels-last weight would be slow and change the layout."""
    if stacked.is_contiguous():
        return wide_sum(stacked, 0)
    order = sorted(range(1, stacked.ndim), key=stacked.stride, reverse=True)
    total = wide_sum(stacked.permute(0, *order), 0)
    return total.permute([order.index(dim) for dim in range(1, stacked.ndim)])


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

    def __init__(self, block: Callable[[slice], Tensor], count: int, like: Tensor) -> None:
        self.block = block
        self._slices = list(blocks(count, like.numel(), like))

    @cached_property
    def _sweep(self) -> tuple[Tensor, Tensor]:
        formed = (self.block(which) for which in self._slices)
        total, norms = _row_sum(block := next(formed)), [row_norms(block)]
        for block in formed:
            total += block[0] if len(block) == 1 else _row_sum(block)
            norms.append(row_norms(block))
        return total, torch.cat(norms)

    def total(self) -> Tensor:
        return self._sweep[0]

    def norms(self) -> Tensor:
        return self._sweep[1]


def is_one_block(count: int, like: Tensor) -> bool:
    return count * like.numel() <= block_size(like)


def formed(block: Callable[[slice], Tensor], count: int, like: Tensor) -> Shares:
    """`count` shares that are each as large as `like`, kept whole if they fit in one block."""
    if is_one_block(count, like):
        return Stacked(block(slice(0, count)))
    return Blockwise(block, count, like)


class Factored:
    """Shares LᵀR, squared without being formed: ‖LᵀR‖² = Σ (LLᵀ) ∘ (RRᵀ)."""

    def __init__(self, left: Tensor, right: Tensor) -> None:
        self.left, self.right = left, right

    def block(self, which: slice) -> Tensor:
        return torch.bmm(self.left[which].mT, self.right[which])

    def total(self) -> Tensor:
        return self.left.flatten(0, 1).T @ self.right.flatten(0, 1)

    def norms(self) -> Tensor:
        left, right = widen(self.left), widen(self.right)
        grams = torch.bmm(left, left.mT).mul_(torch.bmm(right, right.mT))
        return grams.sum((1, 2)).clamp_(min=0).sqrt_()


class Banded(Factored):
    """Shares LᵀR, formed a band of rows at a time, so that each is squared while in the cache."""

    @cached_property
    def _sweep(self) -> tuple[Tensor, Tensor]:
        (count, _, height), width = self.left.shape, self.right.shape[2]
        total, norms = widen(self.left.new_empty(0)).new_empty(height, width), []
        for rows in blocks(height, min(count, 2 if on_host(total) else count) * width, total):
            band = Factored(self.left[..., rows], self.right)
            shares = formed(band.block, count, total[rows])
            total[rows] = shares.total()
            norms.append(shares.norms())
        return total, joined_norms(norms)

    def total(self) -> Tensor:
        return self._sweep[0]

    def norms(self) -> Tensor:
        return self._sweep[1]


def outer_products(left: Tensor, right: Tensor) -> Shares:
    """Shares LᵀR from factors shaped (micro-batches, rows, width), in the cheapest form."""
    count, rows, height = left.shape
    width = right.shape[2]
    numbers = count * height * width
    # Writing, summing and squaring one number of a share costs about as much as 16 products.
    if rows * rows * (height + width) <= 16 * height * width and numbers > small_size(left):
        return Factored(left, right)
    if numbers > block_size(left):
        return Banded(left, right)
    return Stacked(torch.bmm(left.mT, right))


class LookedUpRows:
    """Shares of a large table, squared at the cost of the rows that they touch."""

    def __init__(self, ids: Tensor, grads: Tensor, vocabulary: int) -> None:
        self.ids, self.grads, self.vocabulary = ids, grads, vocabulary

    def block(self, which: slice) -> Tensor:
        return _add_rows(self.ids[which], self.grads[which], self.vocabulary)

    def total(self) -> Tensor:
        table = self.grads.new_zeros(self.vocabulary, self.grads.shape[2])
        return table.index_add_(0, self.ids.flatten(), self.grads.flatten(0, 1))

    def norms(self) -> Tensor:
        # Equal ids get the same slot. Unlike `unique`, this does not wait for a GPU.
        ids = self.ids.contiguous()
        slots = torch.searchsorted(ids.sort(1).values, ids)
        return row_norms(_add_rows(slots, self.grads, ids.shape[1]))

    def as_one(self) -> LookedUpRows:
        """The total, as the share of a single micro-batch."""
        return LookedUpRows(
            self.ids.reshape(1, -1), self.grads.flatten(0, 1)[None], self.vocabulary
        )

    def inner(self, other: Shares) -> Tensor:
        """Each share's inner product with the other's, from the rows that were looked up."""
        count, rows = self.ids.shape
        products = []
        for which in blocks(count, rows * max(rows, self.grads.shape[2]), self.grads):
            ids = self.ids[which]
            if isinstance(other, Factored):
                left = other.left[which]
                met = torch.bmm(
                    left.gather(2, ids[:, None].expand(-1, left.shape[1], -1)).mT,
                    other.right[which],
                )
            else:
                met = other.block(which).take_along_dim(ids[..., None], 1)
            products.append((met * self.grads[which]).sum((1, 2)))
        return torch.cat(products)


def _add_rows(ids: Tensor, grads: Tensor, height: int) -> Tensor:
    count, _, width = grads.shape
    rows = ids + height * torch.arange(count, device=ids.device)[:, None]
    tables = grads.new_zeros(count * height, width)
    return tables.index_add_(0, rows.flatten(), grads.flatten(0, 1)).view(count, height, width)


class Reduced:
    """Shares of which only the norms and the total are left."""

    def __init__(self, norms: Tensor, total: Tensor) -> None:
        self._norms, self._total = norms, total

    def block(self, which: slice) -> Tensor:
        raise NotImplementedError

    def total(self) -> Tensor:
        return self._total

    def norms(self) -> Tensor:
        return self._norms


class Transposed:
    """The shares of a matrix, from those of its transpose."""

    def __init__(self, inner: Shares) -> None:
        self.inner, self.norms = inner, inner.norms

    def block(self, which: slice) -> Tensor:
        return self.inner.block(which).mT

    def total(self) -> Tensor:
        return self.inner.total().mT


class Layered:
    """The shares of a stack of matrices, from those of each."""

    def __init__(self, layers: Sequence[Shares]) -> None:
        self.layers = layers

    def block(self, which: slice) -> Tensor:
        return torch.stack([widen(layer.block(which)) for layer in self.layers], 1)

    def total(self) -> Tensor:
        return torch.stack([widen(layer.total()) for layer in self.layers])

    def norms(self) -> Tensor:
        return joined_norms([layer.norms() for layer in self.layers])


def joined_norms(norms: Sequence[Tensor]) -> Tensor:
    """Norms over several separate parts of a weight."""
    return norms[0] if len(norms) == 1 else row_norms(torch.stack(list(norms), 1))


def norms_of_sum(parts: Sequence[Shares], count: int, like: Tensor) -> Tensor:
    """Norms where a weight was used more than once: add first, then square."""
    if len(parts) == 1:
        return parts[0].norms()
    if lookups := [part for part in parts if isinstance(part, LookedUpRows)]:
        ids, grads = zip(*((each.ids, each.grads) for each in lookups), strict=True)
        table = LookedUpRows(torch.cat(ids, 1), torch.cat(grads, 1), lookups[0].vocabulary)
        if not (others := [part for part in parts if part not in lookups]):
            return table.norms()
        squares = table.norms().square() + norms_of_sum(others, count, like).square()
        return (squares + 2 * sum(map(table.inner, others))).clamp_(min=0).sqrt_()
    factored = [part for part in parts if type(part) is Factored]
    if len(factored) == len(parts) and not factored[0].left.is_mps:
        # The parts may nearly cancel, which float32 Gram matrices cannot resolve.
        left = torch.cat([part.left for part in factored], 1)
        right = torch.cat([part.right for part in factored], 1)
        return outer_products(left.double(), right.double()).norms().to(widen(left).dtype)

    def block(which: slice) -> Tensor:
        first, *others = (widen(part.block(which)) for part in parts)
        return sum(others, first)

    return torch.cat([row_norms(block(which)) for which in blocks(count, like.numel(), like)])
