"""Data that fits in memory: a batch is one indexing operation."""

import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from noisebatch.noise.layout import Groups
from noisebatch.objective import Batch
from noisebatch.order import Ids, Order


class MemorySplit:
    """The examples `members` of two tensors, which other splits may share."""

    def __init__(self, inputs: Any, targets: Tensor, members: Ids | None = None) -> None:
        self.inputs, self.targets = inputs, targets
        self.members = torch.arange(len(targets)) if members is None else torch.from_numpy(members)

    @property
    def size(self) -> int:
        return len(self.members)

    def fetch(self, ids: Tensor) -> Batch:
        rows = self.members[ids]
        return Batch(self._inputs_at(rows), self.targets.index_select(0, rows), ids)

    def _inputs_at(self, rows: Tensor) -> Any:
        return self.inputs.index_select(0, rows)

    def reader(self, order: Order, position: int) -> "MemoryReader":
        return MemoryReader(self, order, position)

    def batches(self, size: int) -> Iterator[Batch]:
        for rows in Groups(self.size, size):
            yield self.fetch(torch.arange(rows.start, rows.stop))

    def fingerprint(self) -> str:
        return self._checksum(self.inputs)

    def _checksum(self, *inputs: Tensor) -> str:
        checksum = 0
        for tensor in (*inputs, self.targets, self.members):
            checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
        return f"{self.size} examples, checksum {checksum:08x}"


class MemoryReader:
    def __init__(self, split: MemorySplit, order: Order, position: int) -> None:
        self._split, self._order, self._position = split, order, position

    def take(self, count: int) -> Batch:
        ids = self._order.ids(self._position, count)
        self._position += count
        return self._split.fetch(torch.from_numpy(ids))
