"""The processes that share a run, and what they tell each other. With one, nothing is sent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Protocol

import torch
from torch import Tensor, distributed

from noisebatch.tensors.norms import squared_norm
from noisebatch.tensors.private import copy_each_
from noisebatch.tensors.transfer import Download


class Pool(Protocol):
    """A way for sums to cross `count` ranks."""

    @property
    def count(self) -> int: ...

    def pool(self, summed: Sequence[Tensor], common: Sequence[Tensor]) -> list[list[float]]:
        """Send the vectors as `Ranks.send` does, and wait for their numbers."""


@dataclass
class Pooled:
    """Vectors on their way to the host."""

    download: Download
    lengths: list[int]

    @cached_property
    def numbers(self) -> list[list[float]]:
        numbers = iter(self.download.numbers())
        return [list(islice(numbers, length)) for length in self.lengths]


@dataclass(frozen=True)
class Ranks:
    """This process is number `index` of `count`."""

    index: int = 0
    count: int = 1
    group: Any = None  # torch's process group; None for its default one

    @classmethod
    def of(cls, group: Any) -> Ranks:
        return cls(distributed.get_rank(group), distributed.get_world_size(group), group)

    @property
    def leads(self) -> bool:
        """Whether this is the rank that writes and prints."""
        return self.index == 0

    def gather(self, *values: float) -> list[list[float]]:
        """For each value, what every rank passed."""
        if self.count == 1:
            return [[value] for value in values]
        device = "cuda" if distributed.get_backend(self.group) == "nccl" else "cpu"
        table = torch.zeros(len(values), self.count, dtype=torch.float64)
        table[:, self.index] = torch.tensor(values, dtype=torch.float64)
        distributed.all_reduce(table := table.to(device), group=self.group)
        return table.tolist()

    def largest(self, value: float) -> float:
        return max(self.gather(value)[0])

    def send(self, summed: Sequence[Tensor], common: Sequence[Tensor]) -> Pooled:
        """Vectors in one message: the sums of some over all ranks, then rank 0's values of others.

        A last digit that differed among the `common` could make ranks choose different batches.
        """
        parts = [*summed, *(common if self.leads else map(torch.zeros_like, common))]
        message = torch.cat(parts)
        if self.count > 1:
            distributed.all_reduce(message, group=self.group)
        return Pooled(Download(message), list(map(len, parts)))

    def pool(self, summed: Sequence[Tensor], common: Sequence[Tensor]) -> list[list[float]]:
        return self.send(summed, common).numbers

    def gather_objects(self, value: Any) -> list[Any]:
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value, self.group)
        return values

    def follow_leader(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite the tensors with rank 0's, in one message for each type."""
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = [tensor.detach() for tensor in tensors if tensor.dtype == dtype]
            message = torch.cat([tensor.flatten() for tensor in alike])
            distributed.broadcast(message, group=self.group, group_src=0)
            if not self.leads:
                parts = zip(message.split([t.numel() for t in alike]), alike, strict=True)
                copy_each_(alike, [part.view(tensor.shape) for part, tensor in parts])

    def rows(self, examples: int, unit: int) -> slice:
        """This rank's part of a batch: whole units if there are enough, or else an even part."""
        unit = unit if examples >= unit * self.count else 1
        units = math.ceil(examples / unit)
        start, stop = (math.ceil(units * r / self.count) for r in (self.index, self.index + 1))
        return slice(start * unit, min(stop * unit, examples))


ALONE = Ranks()


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def sharded_norms(tensors: Sequence[Any]) -> Tensor:
    """The norms of tensors that are spread over all ranks. Every rank must call this."""
    squares = []
    for tensor in tensors:
        shards = 1
        if is_sharded(tensor):
            sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
            shards = math.prod(size for size, placement in sizes if not placement.is_replicate())
            tensor = tensor.to_local()
        squares.append(squared_norm(tensor) * shards / distributed.get_world_size())
    distributed.all_reduce(message := torch.stack(squares))
    return message.sqrt()
