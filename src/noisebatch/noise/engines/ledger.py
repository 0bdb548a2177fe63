"""One parameter's shares, from all the operations that used it."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from noisebatch.noise.engines.origins import Form, Region
from noisebatch.noise.shares import (
    LookedUpRows,
    Reduced,
    Shares,
    Stacked,
    Transposed,
    joined_norms,
    norms_of_sum,
)
from noisebatch.tensors.norms import norm, total_norm, widen

SMALL = 4096  # numbers in a parameter; below, a call costs more than its arithmetic


class Entry(NamedTuple):
    """One use. `total` is the gradient that a tap gave in autograd's place, if it did."""

    form: Form | Region
    shares: Shares
    total: Tensor | None = None

    def summed(self) -> Tensor:
        return widen(self.shares.total() if self.total is None else self.total)


def settle(parameter: Tensor, entries: list[Entry], count: int) -> tuple[Tensor, Tensor] | None:
    """The norms of the shares and of their total. None if they cannot be added up."""
    if len(entries) == 1:
        _, shares, total = entry = entries[0]
        if total is None and isinstance(shares, LookedUpRows):  # the table may be vast
            return shares.norms(), shares.as_one().norms()[0]
        return shares.norms(), norm(entry.summed())
    if any(isinstance(entry.shares, Reduced) for entry in entries):
        return None
    by_region = defaultdict[Form | Region, list[Entry]](list)
    for entry in entries:
        by_region[entry.form].append(entry)
    if len(by_region) > 1 and not _are_apart(list(by_region)):
        by_region.clear()
        by_region[Form.WHOLE] = [of_whole(parameter, entry) for entry in entries]
    groups, size = by_region.values(), parameter.numel()
    norms = [norms_of_sum([entry.shares for entry in group], count, size) for group in groups]
    totals = (sum(map(Entry.summed, others), first.summed()) for first, *others in groups)
    return joined_norms(norms), total_norm(totals)


def small_shares(entries: list[Entry], gradient: Tensor) -> Tensor | None:
    """The stacked shares, if they are so few that it pays to settle them with others."""
    shares = entries[0].shares if len(entries) == 1 else None
    is_small = gradient.numel() <= SMALL and not gradient.is_sparse
    return shares.stacked if is_small and type(shares) is Stacked else None


def settle_small(
    waiting: Mapping[Tensor, tuple[Tensor, Tensor]],
) -> Iterator[tuple[Tensor, tuple[Tensor, ...]]]:
    """From gradients and shares, the norms of the gradient, of the shares and of their total."""
    alike = defaultdict[Hashable, list[Tensor]](list)
    for parameter, (gradient, shares) in waiting.items():
        alike[gradient.shape, shares.shape, gradient.dtype, gradient.device].append(parameter)
    for group in alike.values():
        gradients, shares = map(torch.stack, zip(*(waiting[each] for each in group), strict=True))
        shares = shares.reshape(*shares.shape[:2], -1)
        rows = widen(gradients).reshape(len(group), -1), shares, shares.sum(1)
        norms = (vector_norm(each, dim=-1).unbind() for each in rows)
        yield from zip(group, zip(*norms, strict=True), strict=True)


def _are_apart(forms: list[Form | Region]) -> bool:
    regions = sorted(form for form in forms if isinstance(form, Region))
    return len(regions) == len(forms) and all(a.end <= b.offset for a, b in pairwise(regions))


def of_whole(parameter: Tensor, entry: Entry) -> Entry:
    """The entry for a view, as one for the whole parameter."""
    region, shares, total = entry
    if not isinstance(region, Region):
        return entry
    is_transpose = region == (0, tuple(parameter.shape[::-1]), parameter.stride()[::-1])
    if is_transpose and parameter.ndim == 2 and isinstance(shares, Transposed):
        return Entry(Form.WHOLE, shares.inner, None if total is None else total.mT)
    return Entry(Form.WHOLE, _Placed(parameter, region, shares))


class _Placed:
    """A view's shares, with zeros around them."""

    def __init__(self, parameter: Tensor, region: Region, shares: Shares) -> None:
        self._parameter, self._region, self._shares = parameter, region, shares

    def _place(self, stacked: Tensor) -> Tensor:
        (offset, shape, stride), parameter = self._region, self._parameter
        memory = stacked.new_zeros(count := len(stacked), size := parameter.numel())
        memory.as_strided((count, *shape), (size, *stride), offset).copy_(stacked)
        return memory.as_strided((count, *parameter.shape), (size, *parameter.stride()))

    def block(self, which: slice) -> Tensor:
        return self._place(self._shares.block(which))

    def total(self) -> Tensor:
        return self._place(self._shares.total()[None])[0]

    def norms(self) -> Tensor:
        return self._shares.norms()
