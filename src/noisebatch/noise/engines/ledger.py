"""One parameter's shares, from all the operations that used it."""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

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

SMALL = 1 << 14  # numbers; below, a call costs more than its arithmetic


def shrunk(tensor: Tensor) -> Tensor:
    """A tensor with the same norm. A small one is left as it is, to be measured with others."""
    return widen(tensor) if tensor.numel() <= SMALL and not tensor.is_sparse else norm(tensor)


class Entry(NamedTuple):
    """One use. `total` is the gradient that a tap gave in autograd's place, if it did."""

    form: Form | Region
    shares: Shares
    total: Tensor | None = None

    def summed(self) -> Tensor:
        return widen(self.shares.total() if self.total is None else self.total)


def settle(
    parameter: Tensor, entries: list[Entry], gradient: Tensor, count: int
) -> tuple[Tensor, Tensor | None] | None:
    """The shares and their total, as `shrunk` leaves them. None if they cannot be added up.

    The total is None where it is the gradient itself.
    """
    if len(entries) == 1:
        _, shares, total = entry = entries[0]
        is_small = type(shares) is Stacked and shares.stacked.numel() <= SMALL
        rows = shares.stacked if is_small else shares.norms()  # type: ignore[attr-defined]
        if total is None and isinstance(shares, LookedUpRows):  # the table may be vast
            return rows, shares.as_one().norms()
        return rows, None if total is gradient else shrunk(entry.summed())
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
