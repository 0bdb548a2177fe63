"""The sizes of one pass's gradients and shares, taken in few calls."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from noisebatch.tensors.device import on_host
from noisebatch.tensors.norms import (
    flatten_rows,
    norm,
    norms_of,
    shrunk,
    small_size,
    wide_sum,
    wide_type,
)

HELD_AT_ONCE = 16  # times the largest small tensor


class Sizes:
    """For each parameter, tensors with the norms of its shares, of their sum and of its gradient.

    Args:
        factors: one for each micro-batch's share, if they are not all 1.
    """

    def __init__(self, factors: Tensor | None = None) -> None:
        self._factors = factors
        self._shares: dict[Tensor, Tensor] = {}
        self._sums: dict[Tensor, Tensor] = {}
        self._gradients: dict[Tensor, Tensor | None] = {}  # None: it is the sum
        self._held = defaultdict[tuple[torch.dtype, torch.device], dict[Tensor, Tensor]](dict)
        self._numbers_held = 0

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._gradients

    def add_gradient(self, parameter: Tensor, gradient: Tensor | None) -> None:
        """None stands for the sum of the shares."""
        if gradient is not None:  # autograd copies one that is held, which on a GPU saves nothing
            gradient = shrunk(gradient) if on_host(gradient) else norm(gradient)
        self._gradients[parameter] = gradient

    def add_norms(self, parameter: Tensor, norms: Tensor, total: Tensor) -> None:
        """Each share's norm, and anything with the norm of their sum."""
        self._shares[parameter], self._sums[parameter] = self._weighted(norms), shrunk(total)

    def add_stack(self, parameter: Tensor, stacked: Tensor) -> None:
        """Small shares themselves. They wait for others."""
        self._held[stacked.dtype, stacked.device][parameter] = flatten_rows(stacked)
        self._numbers_held += stacked.numel()
        if self._numbers_held > HELD_AT_ONCE * small_size(stacked):
            self._take_held()

    def forget_shares(self, parameter: Tensor) -> None:
        self._take_held()
        self._gradients[parameter] = self._gradient_of(parameter)
        self._shares.pop(parameter, None)
        self._sums.pop(parameter, None)

    def norms(self, parameters: Sequence[Tensor]) -> Tensor:
        """Three rows, with a column for each parameter. What was never added is zero."""
        self._take_held()
        rows = (self._shares.get, self._sums.get, self._gradient_of)
        return norms_of([row(p) for row in rows for p in parameters], parameters[0]).view(3, -1)

    def _gradient_of(self, parameter: Tensor) -> Tensor | None:
        gradient = self._gradients.get(parameter)
        return self._sums.get(parameter) if gradient is None else gradient

    def _weighted(self, rows: Tensor) -> Tensor:
        if self._factors is None:
            return rows
        return rows * self._factors.to(rows.device).view(-1, *[1] * (rows.ndim - 1))

    def _take_held(self) -> None:
        for stacks in self._held.values():
            joined, widths = torch.cat([*stacks.values()], 1), [s.shape[1] for s in stacks.values()]
            weighted = self._weighted(joined)
            if on_host(joined) and self._factors is None:  # its norms of columns are slow
                self._shares.update((p, shrunk(stacked)) for p, stacked in stacks.items())
            else:
                columns = vector_norm(weighted, dim=0, dtype=wide_type(weighted))
                self._shares.update(zip(stacks, columns.split(widths), strict=True))
            self._sums.update(zip(stacks, wide_sum(joined, 0).split(widths), strict=True))
        self._held.clear()
        self._numbers_held = 0
