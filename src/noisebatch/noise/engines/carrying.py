"""Shares of a tensor that is made from parameters, carried back to them through its small graph."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import Tensor

from noisebatch.noise.engines.taps import Tap, tap_at
from noisebatch.noise.shares import Reduced, Shares, Stacked
from noisebatch.tensors.graph import (
    Edge,
    Gradients,
    Node,
    differentiate,
    filled,
    nodes_behind,
    propagate,
)
from noisebatch.tensors.norms import norm, widen

KEPT_NUMBERS = 1 << 23  # larger shares are squared one by one


class Carrier:
    """The way from one edge back to the trained parameters.

    Args:
        closed: edges behind which lie the examples.
        is_read: whether a tap on the way takes shares itself, so that none may pass it.
    """

    def __init__(
        self,
        start: Edge,
        closed: Container[Edge],
        trained: Container[Tensor],
        is_read: Callable[[Tap], bool],
    ) -> None:
        self._start, self._closed, self._is_read = start, closed, is_read
        self._nodes = [] if start in self else nodes_behind(start[0], self)
        leaves = (getattr(node, "variable", None) for node in self._nodes)
        self.parameters = [leaf for leaf in leaves if leaf is not None and leaf in trained]

    def __contains__(self, edge: object) -> bool:
        """Whether the way ends at this edge."""
        tap = tap_at(edge[0])  # type: ignore[index]
        return edge in self._closed or (tap is not None and self._is_read(tap))

    def carry(self, shares: Shares, count: int) -> Mapping[Tensor, Shares]:
        fits = {p: count * p.numel() <= KEPT_NUMBERS for p in self.parameters}
        kept, totals = defaultdict[Tensor, list[Tensor]](list), dict[Tensor, Tensor]()
        for place in range(count):
            found = self._backward(shares.block(slice(place, place + 1))[0])
            for parameter, is_small in fits.items():
                share = widen(
                    found[parameter] if parameter in found else torch.zeros_like(parameter)
                )
                kept[parameter].append(share if is_small else norm(share))
                if not is_small:
                    totals[parameter] = totals[parameter].add_(share) if place else share.clone()
        stacks = {parameter: torch.stack(rows) for parameter, rows in kept.items()}
        return {p: Stacked(s) if fits[p] else Reduced(s, totals[p]) for p, s in stacks.items()}

    def _backward(self, gradient: Tensor) -> dict[Tensor, Tensor]:
        found: dict[Tensor, Any] = {}

        def through(node: Node, gradients: Gradients) -> Gradients:
            if hasattr(node, "variable"):
                found[node.variable] = gradients[0]
                return ()
            return gradients if tap_at(node) else differentiate(node, gradients)

        propagate(self._nodes, {self._start: filled(self._start, gradient)}, through, self)
        return found
