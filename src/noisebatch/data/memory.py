"""Data that fits in memory: a batch is one indexing operation."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from noisebatch.data.batch import Batch
from noisebatch.data.order import Ids, Order
from noisebatch.data.spec import DataSpec
from noisebatch.tensors.device import free_memory
from noisebatch.tensors.partition import Partition
from noisebatch.tensors.ranks import ALONE, Ranks
from noisebatch.tensors.transfer import upload

DEVICE_SHARE = 0.1  # of its free memory


class MemorySplit:
    """The examples `members` of two tensors, which other splits may share."""

    def __init__(self, inputs: Any, targets: Tensor, members: Ids | None = None) -> None:
        self.inputs, self.targets = inputs, targets
        self.members = torch.arange(len(targets)) if members is None else torch.from_numpy(members)

    @property
    def size(self) -> int:
        return len(self.members)

    def fetch(self, ids: Ids) -> Batch:
        rows = upload(self.members[own := torch.from_numpy(ids)], self.targets.device)
        return Batch(self._inputs_at(rows), self.targets.index_select(0, rows), own)

    def on(self, device: torch.device) -> MemorySplit:
        """A copy of its examples on the device, if they are plain tensors and leave it room."""
        if not isinstance(self.inputs, Tensor) or self.inputs.device == device:
            return self
        example_bytes = self.inputs[0].nbytes + self.targets[0].nbytes
        if example_bytes * self.size > DEVICE_SHARE * free_memory(device):
            return self
        inputs, targets = (each[self.members].to(device) for each in (self.inputs, self.targets))
        return MemorySplit(inputs, targets)

    def part(self, ids: Ids) -> Self:
        return type(self)(self.inputs, self.targets, self.members.numpy()[ids])

    def _inputs_at(self, rows: Tensor) -> Any:
        return self.inputs.index_select(0, rows)

    def reader(self, order: Order, position: int, ranks: Ranks = ALONE) -> DirectReader:
        return DirectReader(lambda _, ids: self.fetch(ids), order, position, ranks)

    def batches(self, size: int, ranks: Ranks = ALONE) -> Iterator[Batch]:
        for rows in list(Partition(self.size, size))[ranks.index :: ranks.count]:
            yield self.fetch(np.arange(rows.start, rows.stop))

    def count_classes(self, spec: DataSpec) -> list[int] | None:
        if spec.classes is None:
            return None
        return self.targets[self.members].flatten().bincount(minlength=spec.outputs).tolist()

    def fingerprint(self) -> str:
        return self._checksum(self.inputs)

    def _checksum(self, *inputs: Tensor) -> str:
        checksum = 0
        for tensor in (*inputs, self.targets, self.members):
            checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
        return f"{self.size} examples, checksum {checksum:08x}"


@dataclass
class DirectReader:
    """Fetches examples when they are asked for. `fetch` takes their position and their ids."""

    fetch: Callable[[int, Ids], Batch]
    order: Order
    position: int
    ranks: Ranks

    def take(self, count: int, unit: int = 1) -> tuple[Batch, slice]:
        rows = self.ranks.rows(count, unit)
        start, self.position = self.position + rows.start, self.position + count
        return self.fetch(start, self.order.ids(start, rows.stop - rows.start)), rows
