"""Consecutive examples, cut into slices."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Partition:
    """`examples` consecutive examples, cut into slices of `size`. The last may be short."""

    examples: int
    size: int

    def __len__(self) -> int:
        return -(-self.examples // self.size)

    def __iter__(self) -> Iterator[slice]:
        for start in range(0, self.examples, self.size):
            yield slice(start, min(start + self.size, self.examples))

    @property
    def sizes(self) -> list[int]:
        return [rows.stop - rows.start for rows in self]

    def stack(self, rows: Tensor) -> Tensor:
        """(examples, rows, ...) → (slices, rows, ...), padded with zeros."""
        if missing := -self.examples % self.size:
            rows = torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])])
        return rows.reshape(len(self), -1, *rows.shape[2:])
