"""Norms that stay accurate for millions of numbers, in any memory layout."""

import math
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor
from torch.linalg import vector_norm

from noisebatch.tensors.device import on_host
from noisebatch.tensors.private import norm_of_each

_WIDE = frozenset([torch.float32, torch.float64, torch.complex64, torch.complex128])
TINY, SMALL_ON_ACCELERATORS = 1 << 14, 1 << 22  # numbers
LONG_SUM = 1 << 16  # a running float32 sum of more squares than this loses digits


def widen(tensor: Tensor) -> Tensor:
    """At least float32, since sixteen bits are too few for sums of squares."""
    return tensor if tensor.dtype in _WIDE else tensor.float()


def wide_type(tensor: Tensor) -> torch.dtype:
    return tensor.dtype if tensor.dtype in _WIDE else torch.float32


def wide_sum(tensor: Tensor, dims: int | tuple[int, ...]) -> Tensor:
    """`widen(tensor).sum(dims)`, which a GPU does without the copy."""
    return tensor.sum(dims, dtype=wide_type(tensor))


def small_size(beside: Tensor) -> int:
    """Up to this many numbers, a call costs more than its arithmetic."""
    return TINY if on_host(beside) else SMALL_ON_ACCELERATORS


def flatten_rows(stacked: Tensor) -> Tensor:
    """(rows, *shape) → (rows, numbers), each row in the order that it has in memory."""
    if stacked.ndim == 2:
        return stacked
    if not stacked.is_contiguous():
        stacked = stacked.permute(0, *sorted(range(1, stacked.ndim), key=stacked.stride)[::-1])
    return stacked.reshape(len(stacked), -1)


def row_norms(stacked: Tensor) -> Tensor:
    if not on_host(stacked):  # it sums in a tree anyway
        return cast(Tensor, vector_norm(flatten_rows(stacked), dim=1, dtype=wide_type(stacked)))
    rows = flatten_rows(widen(stacked))
    length = rows.shape[1]
    if length > LONG_SUM:  # two short sums, which also keeps every core busy
        piece = math.gcd(length, 3 * 5 * 512)
        if piece < 16:
            return rows.abs().square_().sum(1).sqrt()
        rows = vector_norm(rows.unflatten(1, (-1, piece)), dim=2)
    return cast(Tensor, vector_norm(rows, dim=1))


def norm(tensor: Tensor) -> Tensor:
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if tensor.numel() > LONG_SUM and on_host(tensor):
        return row_norms(tensor[None])[0]
    return cast(Tensor, vector_norm(tensor, dtype=wide_type(tensor)))


def shrunk(tensor: Tensor) -> Tensor:
    """A tensor with the same norm. A tiny one is left as it is, for `norms_of`."""
    return widen(tensor) if tensor.numel() <= TINY and not tensor.is_sparse else norm(tensor)


def squared_norm(tensor: Tensor) -> Tensor:
    return norm(tensor).square()


def total_norm(tensors: Iterable[Tensor]) -> Tensor:
    """The norm of all the tensors' numbers together."""
    return norm(torch.stack([norm(tensor.detach()) for tensor in tensors]))


def norms_of(tensors: list[Tensor | None], like: Tensor) -> Tensor:
    """The norms of many tensors at once, with zero in place of None."""
    present = [each for each in tensors if each is not None]
    found = iter(norm_of_each(present) if present else ())
    return stack_or_zeros([None if each is None else next(found) for each in tensors], like)


def stack_or_zeros(values: list[Any], like: Tensor, *shape: int) -> Tensor:
    """One row for each value, on the device of `like`, with zeros of `shape` in place of None."""
    device = like.device
    if any(value is None or value.device != device for value in values):
        zeros = widen(torch.zeros(shape, dtype=like.dtype.to_real(), device=device))
        values = [zeros if value is None else value.to(device) for value in values]
    return torch.stack(values)
