"""A recurrent kernel, called once for each micro-batch."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from noisebatch.noise.engines.origins import Form, Origin
from noisebatch.noise.recurrent.call import RecurrentCall, State
from noisebatch.tensors.norms import norm, stack_or_zeros
from noisebatch.tensors.partition import Partition
from noisebatch.tensors.private import unintercepted


class Slicer:
    """Gives each micro-batch aliases of the weights, whose gradients are its shares.

    Args:
        report: takes a parameter, its shares' norms and their total.
    """

    def __init__(self, split: Partition, report: Callable[[Tensor, Tensor, Tensor], None]) -> None:
        self._split, self._report = split, report
        self._aliases: dict[Tensor, list[Tensor]] = {}

    def serves(self, call: RecurrentCall, origins: Mapping[int, Origin | None]) -> bool:
        found = (origins.get(id(weight)) for weight in call.weights)
        return (
            call.running is None
            and call.inputs.shape[1] == self._split.examples
            and all(each is None or each.form is Form.WHOLE for each in found)
            and not any(origins.get(id(state)) for state in call.start)
            and (call.inputs.is_cpu or not call.dropout)  # cuDNN draws its masks in its own way
        )

    def run(self, call: RecurrentCall, origins: Mapping[int, Origin | None]) -> State:
        aliases = [
            self._aliases_of(weight, origin.parameter)
            if (origin := origins.get(id(weight))) and weight.requires_grad
            else [weight] * len(self._split)
            for weight in call.weights
        ]
        # Between layers, dropout must see the whole batch, to draw the masks that it would have.
        depth, each = 1 if call.dropout else call.layers, len(aliases) // call.layers
        settings = call.has_bias, depth, 0.0, call.train, call.ways == 2, False
        rows, ends = call.inputs, []
        for first in range(0, call.layers, depth):
            rows = functional.dropout(rows, call.dropout) if first else rows
            starts = [state[first * call.ways :][: depth * call.ways] for state in call.start]
            pieces = (tensor.split(self._split.size, 1) for tensor in (rows, *starts))
            weights = zip(*aliases[first * each :][: depth * each], strict=True)
            parts = [
                call.func(inputs, start if call.func is torch.lstm else start[0], own, *settings)
                for own, inputs, *start in zip(weights, *pieces, strict=True)
            ]
            rows, *end = (torch.cat(outputs, 1) for outputs in zip(*parts, strict=True))
            ends.append(end)
        return call.returning(rows, *map(torch.cat, zip(*ends, strict=True)))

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
