"""SAGA, with one table entry for each block of examples."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from noisebatch.errors import InputError
from noisebatch.optim.base import Batches
from noisebatch.optim.sgd import SGD
from noisebatch.optim.source import Closure, Source
from noisebatch.tensors.device import free_memory
from noisebatch.tensors.transfer import constant, upload

SMALLEST_DEFAULT_BLOCK = 16


class SAGA(SGD):
    """SGD on g = ∇f_i(w) − table_i + mean(table), after which table_i ← ∇f_i(w).

    f_i is the loss on block i, and the table starts at zero (Defazio et al. 2014). A step takes
    the examples `blocks[i]`: `step(closure, block=i)`, or `backward()` and then `step(block=i)`.

    Args:
        examples: the size of the training set.
        block_size: one size, or several to choose from; by default 16, 32, 64 and so on. The
            first whose table takes half of `table_gb` at most is chosen, or else the last.
        table_gb: a larger table is refused, as is one larger than the free memory.
        options: as for `SGD`.
    """

    needs_closure = finite_sum = True

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        examples: int,
        block_size: int | Sequence[int] | None = None,
        table_gb: float = 2.0,
        **options: float,
    ) -> None:
        super().__init__(params, lr, **options)
        if block_size is None:
            block_size = _doublings(SMALLEST_DEFAULT_BLOCK, examples)
        sizes = [block_size] if isinstance(block_size, int) else block_size
        if min(examples, *sizes) < 1:
            raise InputError("SAGA's examples and block_size must be at least 1")
        self.examples = examples
        roomy = (size for size in sizes if self._table_bytes(size) <= table_gb * 1e9 / 2)
        self.block_size = min(next(roomy, sizes[-1]), examples)
        self._check_room(table_gb * 1e9, "table_gb")

    @classmethod
    def for_run(cls, params: ParamsT, batches: Batches, **options: Any) -> Self:
        if batches.ranks > 1:
            raise InputError(
                "optimizer=saga cannot share its table among ranks; try optimizer=svrg"
            )
        given, largest = options["block_size"], batches.largest
        fixed = batches.smallest == largest
        if given is None and fixed and largest != batches.examples:
            smallest = min(batches.micro_batch, largest // 2)
            options["block_size"] = [
                size for size in range(max(smallest, 1), largest + 1) if largest % size == 0
            ]
        elif given is None:  # a reading compares two blocks at least
            options["block_size"] = _doublings(batches.micro_batch, max(largest // 2, 1))
        elif given > largest or (fixed and largest != batches.examples and largest % given):
            raise InputError(
                f"optimizer.block_size: a batch of {largest} cannot be made of blocks of {given}"
            )
        assert batches.examples is not None
        return cls(params, examples=batches.examples, **options)

    @cached_property
    def blocks(self) -> list[Tensor]:
        """The ids of each block's examples, dealt at random."""
        dealt = np.random.default_rng(0).permutation(self.examples)
        return list(torch.from_numpy(dealt).split(self.block_size))

    def estimate(self, source: Source) -> Any:
        found, count = source.by_block(), self._block_count(self.block_size)
        if not all(0 <= block < count for block in found.blocks):
            raise InputError(f"block must be from 0 to {count - 1}, not {found.blocks[0]}")
        self._allocate(count)
        # These weights make the loss a plain mean over blocks, though the last may be short.
        sizes = [min(self.block_size, self.examples - b * self.block_size) for b in found.blocks]
        weights = tuple(size * count / self.examples for size in sizes)
        slots = {block: slot for slot, block in enumerate(found.blocks)}  # a block may come twice
        places = torch.tensor([*found.blocks, *slots, *slots.values()])
        blocks, distinct, latest = upload(places, next(iter(found.gradients)).device).split(
            [len(sizes), len(slots), len(slots)]
        )
        last, changes, means = latest if len(slots) < len(sizes) else slice(None), {}, {}
        for parameter, gradients in found.gradients.items():
            table = self.state[parameter]["table"]
            gradients = gradients * constant(weights, gradients).view(-1, *[1] * parameter.ndim)
            changes[parameter] = gradients - table[blocks]
            means[parameter] = self.state[parameter]["mean"]
            table[distinct] = gradients[last]
            self.state[parameter]["mean"] = means[parameter].add(
                changes[parameter][last].sum(0), alpha=1 / count
            )
        source.mean_of(changes, means)
        self._refresh_means(len(sizes), count)
        return found.loss

    def _source(self, closure: Closure | None, block: int | None = None) -> Source:
        parameters = [parameter for parameter, _ in self._trained()]
        return Source(parameters, closure, None if block is None else int(block))

    def _allocate(self, count: int) -> None:
        for parameter, _ in self._trained():
            state = self.state[parameter]
            if "table" not in state:
                if not self.shared:
                    self._check_room(free_memory(parameter.device), "the free memory")
                    self.shared["replaced"] = 0
                state["table"] = parameter.new_zeros(count, *parameter.shape)
                state["mean"] = torch.zeros_like(parameter)
            elif len(state["table"]) != count:
                raise InputError(
                    f"the loaded table has {len(state['table'])} blocks, not {count}; give SAGA "
                    "the examples and block_size that it was saved with"
                )

    def _refresh_means(self, replaced: int, count: int) -> None:
        """Work the means out afresh once an epoch, since running ones gather rounding errors."""
        self.shared["replaced"] += replaced
        if self.shared["replaced"] >= count:
            self.shared["replaced"] = 0
            for parameter, _ in self._trained():
                self.state[parameter]["mean"].copy_(self.state[parameter]["table"].mean(0))

    def _block_count(self, block_size: int) -> int:
        return math.ceil(self.examples / block_size)

    def _table_bytes(self, block_size: int) -> int:
        return self._block_count(block_size) * sum(p.nbytes for p, _ in self._trained())

    def _check_room(self, room: float, name: str) -> None:
        if (needed := self._table_bytes(self.block_size)) > room:
            raise InputError(
                f"SAGA's table needs {needed / 1e9:.3g} GB ({self._block_count(self.block_size):,} "
                f"blocks of {self.block_size} examples), and {name} is {room / 1e9:.3g} GB. Allow "
                "larger batches and a larger block_size, raise table_gb if there is room, or use "
                "SVRG, which has no table"
            )


def _doublings(first: int, most: int) -> list[int]:
    return [first << n for n in range((most // first).bit_length())] or [most]
