"""A weight that is repeated for every example: a share is the sum of its copies' gradients.

Scales, biases, class tokens, position tables and attention masks all come down to this.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from noisebatch.noise.rules.base import Arguments, Call, Rule, serves
from noisebatch.noise.shares import Shares, Stacked
from noisebatch.tensors.norms import wide_sum, widen


@serves(Tensor.expand, Tensor.expand_as, Tensor.broadcast_to, torch.broadcast_to, Tensor.repeat)
class Expand(Rule):
    weights = ("weight",)

    def replaces(self, arguments: Arguments) -> bool:
        return True

    def bind(self, args: tuple[Any, ...], kwargs: Arguments) -> Arguments | None:
        return {"weight": args[0]} if args else None

    def row_dims(self, arguments: Arguments, output: Tensor) -> int:
        return output.ndim

    def shares(self, call: Call, wanted: Mapping[str, Tensor]) -> dict[str, Shares]:
        weight, grads, axis = wanted["weight"], call.grads, call.layout.axis
        sizes = (1,) * (grads.ndim - weight.ndim) + weight.shape
        repeats = next((dim for dim, size in enumerate(sizes) if size > 1), len(sizes))
        if call.is_in_order and repeats and sizes[repeats:] == grads.shape[repeats:]:
            rows = replace(call, row_dims=repeats).stacked(grads)
            return {"weight": Stacked(wide_sum(rows, 1).reshape(-1, *weight.shape))}
        grads = widen(grads)
        for dim, size in enumerate(sizes):
            if dim != axis and 1 < size < grads.shape[dim]:  # tiled by `repeat`
                grads = grads.unflatten(dim, (-1, size)).sum(dim)
        grads = grads.sum_to_size(*sizes[:axis], grads.shape[axis], *sizes[axis + 1 :])
        # Rows of the axis that are copies of the same one add up, in their own micro-batch.
        count, rows = len(call.split), grads.movedim(axis, 0)
        places = call.owners // call.split.size * sizes[axis]
        if sizes[axis] > 1:
            places += torch.arange(len(rows), device=rows.device) % sizes[axis]
        stacked = rows.new_zeros(count * sizes[axis], *rows.shape[1:]).index_add_(0, places, rows)
        stacked = stacked.unflatten(0, (count, -1)).movedim(1, axis + 1)
        return {"weight": Stacked(stacked.reshape(count, *weight.shape))}
