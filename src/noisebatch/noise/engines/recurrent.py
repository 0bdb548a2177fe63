"""Recurrent layers. Their kernels show no gate's gradient, so each micro-batch gets its own call."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from noisebatch.noise.engines.origins import Form, Origin
from noisebatch.noise.layout.axes import Regular, RowLayout, Selection
from noisebatch.tensors.norms import norm, stack_or_zeros
from noisebatch.tensors.partition import Partition
from noisebatch.tensors.private import unintercepted

RECURRENT = frozenset([torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu])


def _is_packed(args: tuple[Any, ...]) -> bool:
    return isinstance(args[1], Tensor) and not args[1].is_floating_point()


def packed_rows(args: tuple[Any, ...], sorting: Selection | None) -> Selection | None:
    """The rows of a packed sequence, as a selection from its sequences."""
    if not _is_packed(args):
        return sorting
    running = args[1]
    sequences = torch.arange(count := int(running[0]))
    index = sequences.expand(len(running), -1)[sequences < running[:, None]].to(args[0].device)
    earlier = sorting if sorting is not None and sorting.rows == count else None
    return Selection(torch.Size([count]), index, len(index), earlier)


def batch_rows(args: tuple[Any, ...], place: int, shape: torch.Size) -> torch.Size:
    """An output's shape, with zeros for the axes that cannot hold the examples."""
    axis = 1 if place else 0 if _is_packed(args) or args[8] else 1
    return torch.Size(size * (dim == axis) for dim, size in enumerate(shape))


class Slicer:
    """Gives each micro-batch aliases of the weights, whose gradients are its shares.

    Args:
        report: takes a parameter, its shares' norms and their total.
    """

    def __init__(self, split: Partition, report: Callable[[Tensor, Tensor, Tensor], None]) -> None:
        self._split, self._report = split, report
        self._aliases: dict[Tensor, list[Tensor]] = {}

    def run(
        self,
        func: Any,
        args: tuple[Any, ...],
        layouts: Sequence[RowLayout | None],
        origins: Mapping[int, Origin | None],
    ) -> tuple[Tensor, ...] | None:
        """What `func` returns, given the layouts of its first two outputs. None if it cannot be."""
        if _is_packed(args):
            return None
        inputs, state, weights, has_bias, layers, dropout, train, both_ways, batch_first = args
        axis, split = int(not batch_first), self._split
        found = [origins.get(id(weight)) for weight in weights]
        drops = train and dropout > 0 and layers > 1
        if (
            not (layouts[0] == Regular(axis, "whole") or layouts[1] == Regular(1, "whole"))
            or inputs.shape[axis] != split.examples
            or any(each is not None and each.form is not Form.WHOLE for each in found)
            or any(map(origins.get, map(id, state if func is torch.lstm else [state])))
            or (drops and not inputs.is_cpu)  # cuDNN draws its masks in its own way
        ):
            return None
        aliases = [
            self._aliases_of(w, origin.parameter) if origin else [w] * len(split)
            for w, origin in zip(weights, found, strict=True)
        ]
        states, finals = state if func is torch.lstm else [state], []
        rows, per_layer, ways = (
            inputs.transpose(0, 1) if batch_first else inputs,
            len(weights) // layers,
            1 + both_ways,
        )
        # Between layers, dropout must see the whole batch, to draw the masks that it would have.
        depth = 1 if drops else layers
        for first in range(0, layers, depth):
            rows = functional.dropout(rows, dropout) if first else rows
            own = aliases[first * per_layer : (first + depth) * per_layer]
            starts = (s[first * ways : (first + depth) * ways].split(split.size, 1) for s in states)
            parts = [
                func(
                    x,
                    start if func is torch.lstm else start[0],
                    w,
                    has_bias,
                    depth,
                    0.0,
                    train,
                    both_ways,
                    False,
                )
                for x, start, w in zip(
                    rows.split(split.size, 1),
                    zip(*starts, strict=True),
                    zip(*own, strict=True),
                    strict=True,
                )
            ]
            rows, *ends = (torch.cat(each, 1) for each in zip(*parts, strict=True))
            finals.append(ends)
        return rows.transpose(0, 1) if batch_first else rows, *map(
            torch.cat, zip(*finals, strict=True)
        )

    def _aliases_of(self, weight: Tensor, parameter: Tensor) -> list[Tensor]:
        if weight not in self._aliases:
            norms: list[Tensor | None] = [None] * len(self._split)
            joint = weight.view_as(weight)
            joint.register_hook(partial(self._end, parameter, norms))
            self._aliases[weight] = aliases = [joint.view_as(joint) for _ in norms]
            for place, alias in enumerate(aliases):
                alias.register_hook(partial(_note_norm, norms, place))
        return self._aliases[weight]

    def _end(self, parameter: Tensor, norms: list[Tensor | None], total: Tensor | None) -> None:
        if total is not None:
            self._report(parameter, stack_or_zeros(norms, total), total)

    def close(self) -> None:
        self._aliases.clear()


def _note_norm(norms: list[Tensor | None], place: int, gradient: Tensor | None) -> None:
    with unintercepted():
        norms[place] = None if gradient is None else norm(gradient.detach())
