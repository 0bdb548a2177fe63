"""One parameter's shares, from all the operations that used it."""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from noisebatch.noise.engines.origins import Form, Region
from noisebatch.noise.engines.sizes import Sizes
from noisebatch.noise.shares import (
    LookedUpRows,
    Reduced,
    Shares,
    Stacked,
    Transposed,
    joined_norms,
    norms_of_sum,
)
from noisebatch.tensors.norms import small_size, total_norm, widen


class Entry(NamedTuple):
    """One use. `total` is the gradient that a tap gave in autograd's place, if it did."""

    form: Form | Region
    shares: Shares
    total: Tensor | None = None

    def summed(self) -> Tensor:
        return widen(self.shares.total() if self.total is None else self.total)


def settle(
    parameter: Tensor, entries: list[Entry], gradient: Tensor, count: int, sizes: Sizes
) -> None:
    """Add the gradient to `sizes`, and its shares too if they can be added up."""
    if len(entries) != 1:
        sizes.add_gradient(parameter, gradient)
        if entries and not any(isinstance(entry.shares, Reduced) for entry in entries):
            sizes.add_norms(parameter, *_of_several(parameter, entries, count))
        return
    _, shares, total = entry = entries[0]
    sizes.add_gradient(parameter, None if total is gradient else gradient)
    if type(shares) is Stacked and shares.stacked.numel() <= small_size(gradient):
        sizes.add_stack(parameter, shares.stacked)
    elif total is None and isinstance(shares, LookedUpRows):  # the table may be vast
        sizes.add_norms(parameter, shares.norms(), shares.as_one().norms())
    else:
        sizes.add_norms(parameter, shares.norms(), entry.summed())


def _of_several(parameter: Tensor, entries: list[Entry], count: int) -> tuple[Tensor, Tensor]:
    """The norms of the shares, and of their total."""
    by_region = defaultdict[Form | Region, list[Entry]](list)
    for entry in entries:
        by_region[entry.form].append(entry)
    if len(by_region) > 1 and not _are_apart(list(by_region)):
        by_region.clear()
        by_region[Form.WHOLE] = [of_whole(parameter, entry) for entry in entries]
    groups = by_region.values()
    norms = [norms_of_sum([entry.shares for entry in group], count, parameter) for group in groups]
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
