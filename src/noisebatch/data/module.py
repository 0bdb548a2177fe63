"""The DataModule: an endless stream of batches whose size can change at every step."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from noisebatch.data.batch import Batch
from noisebatch.data.images.pixels import Augmentation
from noisebatch.data.memory import MemorySplit
from noisebatch.data.order import Order
from noisebatch.data.preparation import prepare
from noisebatch.data.splits import Indexed, Reader, Split, Splits
from noisebatch.data.survey import refuse_non_finite
from noisebatch.errors import InputError
from noisebatch.tensors.ranks import ALONE, Ranks
from noisebatch.tensors.transfer import upload

AUGMENTATION_STREAM, EPOCH_STREAM = 1, 2
EPOCH_BATCH = 256


class Draw(NamedTuple):
    """One step's examples.

    Attributes:
        batch: this rank's part of them.
        size: how many they are, on all ranks.
        wanted: the size that was asked for, as far as the data allows.
        cut: the part of that size that the budget had room for.
    """

    batch: Batch
    size: int
    wanted: int
    cut: float


class _Endless:
    """Lightning reads ahead from a loader that has no length, so this one claims a huge one."""

    def __init__(self, draw: Callable[[], Draw]) -> None:
        self._draw = draw

    def __len__(self) -> int:
        return sys.maxsize

    def __iter__(self) -> Iterator[Draw]:
        while True:
            yield self._draw()


class ResizableData(LightningDataModule):
    """Each epoch shows every example once. A batch may span the end of one epoch and the next.

    Sizes and positions count the examples of all ranks. Each rank is given its own part.

    Args:
        micro_batch: ranks get whole ones where they can.
        block: batches consist of fixed blocks of this many examples.
        limit: the last batch is cut so that this many examples are drawn in all.
        coupled: the model normalises over the batch, so it must never get a single example.
    """

    def __init__(
        self,
        splits: Splits,
        seed: int,
        augmentation: Augmentation | None = None,
        ranks: Ranks = ALONE,
        *,
        micro_batch: int = 1,
        block: int = 1,
        limit: int | None = None,
        coupled: bool = False,
    ) -> None:
        super().__init__()
        self.splits, self.seed, self.augmentation, self.ranks = splits, seed, augmentation, ranks
        self.micro_batch, self.limit, self.coupled = micro_batch, limit, coupled
        self.population = splits.train.size
        self.order = Order(self.population or 1, seed, block)
        self.smallest_batch = ranks.count * (2 if coupled else 1)
        self._wanted, self._position = 1, 0
        self._reader: Any = None
        self._train, self._device = splits.train, torch.device("cpu")
        self.fingerprints = {name: part.fingerprint() for name, part in splits.by_name.items()}

    def serve(self, device: torch.device) -> None:
        """Augment batches on this device, and keep the training data there if it fits."""
        train = self.splits.train
        self._train = train.on(device) if isinstance(train, MemorySplit) else train
        self._device = device

    def resize(self, size: int) -> None:
        """Set the size of the very next batch."""
        size, block = min(size, self.population or size), self.order.block
        self._wanted = size if size == self.population else max(size // block, 1) * block

    def draw(self) -> Draw:
        if self._reader is None:
            self._reader = self._train.reader(self.order, self._position, self.ranks)
        size = self._wanted
        if self.limit is not None:
            size = min(size, self.limit - self._position)
        size = max(size, self.smallest_batch)
        cut = min(size / self._wanted, 1)
        if self.order.block > 1:
            size = self.order.examples_in(math.ceil(size / self.order.block), self._position)
        batch = self._take(self._reader, size, AUGMENTATION_STREAM, self._position)
        self._position += size
        return Draw(batch, size, self._wanted, cut)

    def one_epoch(self, batch_size: int, like: Tensor) -> Iterator[Batch]:
        """All training examples, as training sees them: shuffled, and augmented afresh."""
        assert self.population is not None
        # BatchNorm must meet batches like those that it trains on, and none of a single example.
        size = max(batch_size, 0 if self.coupled else EPOCH_BATCH * self.ranks.count)
        count = max(self.population // size, 1)
        order = Order(self.population, self.seed + self._position)
        reader = self._train.reader(order, 0, self.ranks)
        for index in range(count):
            size = (self.population + index) // count
            batch = self._take(reader, size, EPOCH_STREAM, self._position, index)
            yield prepare(batch, self.splits.spec, like)

    def _take(self, reader: Reader, size: int, *key: int) -> Batch:
        batch, rows = reader.take(size, 1 if self.coupled else self.micro_batch)
        self._check("train", self.splits.train, batch)
        if self.augmentation is None:
            return batch
        pixels = upload(batch.inputs, self._device)
        return batch._replace(inputs=self.augmentation(pixels, (self.seed, *key), size, rows))

    def _check(self, name: str, split: Split, batch: Batch) -> None:
        if name in self.splits.unchecked:
            refuse_non_finite(name, split, batch)

    def in_order(self, name: str, size: int, like: Tensor, most: int | None) -> Iterator[Batch]:
        """This rank's part of a split, or of the same `most` of its examples every time."""
        split, ranks = self.splits.by_name[name], self.ranks
        if most is not None and isinstance(split, Indexed) and (total := split.size or 0) > most:
            split = split.part(np.sort(np.random.default_rng(0).choice(total, most, False)))
        size = max(min(size, (split.size or size * ranks.count) // ranks.count), 1)
        count = math.ceil(most / size / ranks.count) if most and split.size is None else None
        for batch in itertools.islice(split.batches(size, ranks), count):
            self._check(name, split, batch)
            yield prepare(batch, self.splits.spec, like)

    def train_dataloader(self) -> _Endless:
        return _Endless(self.draw)

    def transfer_batch_to_device(self, draw: Draw, *_: Any) -> Draw:
        assert self.trainer is not None
        like = next(self.trainer.lightning_module.parameters())
        return draw._replace(batch=prepare(draw.batch, self.splits.spec, like))

    def rewind(self) -> None:
        self._position, self._reader = 0, None

    def close(self) -> None:
        """Stop any workers, and give the device its memory back."""
        self._reader, self._train = None, self.splits.train

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position, "fingerprints": self.fingerprints}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, before in state_dict["fingerprints"].items():
            if (now := self.fingerprints.get(name, "missing")) != before:
                raise InputError(
                    f"data: the {name} data has changed since the checkpoint ({before}, now "
                    f"{now}); put it back, or start a new run"
                )
        self._position = state_dict["position"]
