"""The order in which examples are drawn. It depends only on the seed and the position."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]


class Order:
    """The endless series of example ids: one shuffled epoch after another.

    With `block` above 1, examples are dealt once into blocks of that size, and epochs shuffle whole
    blocks. The last block may be short, and ends every epoch.
    """

    def __init__(self, size: int, seed: int, block: int = 1) -> None:
        self.size, self.seed, self.block = size, seed, block
        self._epoch_number, self._epoch = -1, np.empty(0, np.int64)

    @cached_property
    def dealt(self) -> Ids:
        """All ids, block after block."""
        return np.random.default_rng(self.seed).permutation(self.size)

    @cached_property
    def block_of(self) -> Ids:
        """Each example's block."""
        return np.argsort(self.dealt) // self.block

    def ids(self, position: int, count: int) -> Ids:
        number, offset = divmod(position, self.size)
        if number != self._epoch_number:
            self._epoch_number, self._epoch = number, self._shuffle(number)
        ids = self._epoch[offset : offset + count]
        if len(ids) == count:
            return ids
        return np.concatenate([ids, self.ids(position + len(ids), count - len(ids))])

    def examples_in(self, blocks: int, position: int) -> int:
        """How many examples the next blocks hold."""
        left = self.size - position % self.size
        reaches_last_block = blocks * self.block >= left
        return blocks * self.block - (-self.size % self.block if reaches_last_block else 0)

    def _shuffle(self, number: int) -> Ids:
        generator = np.random.default_rng((self.seed, number))
        if self.block == 1:
            return generator.permutation(self.size)
        whole, short = np.split(self.dealt, [self.size - self.size % self.block])
        return np.concatenate([generator.permutation(whole.reshape(-1, self.block)).ravel(), short])
