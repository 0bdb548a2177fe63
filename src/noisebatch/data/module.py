"""The DataModule: an endless stream of batches whose size can change at every step."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from noisebatch.batch import Batch
from noisebatch.data.images import Augmentation, normalize
from noisebatch.data.splits import Reader, Split, Splits
from noisebatch.errors import InputError
from noisebatch.order import Order
from noisebatch.ranks import ALONE, Ranks
from noisebatch.spec import DataSpec
from noisebatch.tensors.nested import map_tensors

AUGMENTATION_STREAM, PASS_STREAM = 1, 2
PASS_BATCH = 256


def prepare_inputs(inputs: Any, spec: DataSpec, dtype: torch.dtype) -> Any:
    """Inputs as they are stored → as the model takes them."""
    if spec.kind == "image":
        return normalize(inputs, spec, dtype)
    if spec.kind == "text":
        return inputs.long()
    return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, inputs)


class _Endless:
    """Lightning reads ahead from a loader that has no length, so this one claims a huge one."""

    def __init__(self, draw: Callable[[], Batch]) -> None:
        self._draw = draw

    def __len__(self) -> int:
        return sys.maxsize

    def __iter__(self) -> Iterator[Batch]:
        while True:
            yield self._draw()


class ResizableData(LightningDataModule):
    """Each pass shows every example once. A batch may span the end of one pass and the next.

    Sizes and positions count the examples of all ranks. Each rank is given its own part.

    Attributes:
        batch_size: the size of the next batch.
        position: examples drawn so far.
        drawn_size: the size of the latest batch.
        cut: the part of the latest batch that `limit` left.
        limit: the last batch is cut so that `position` ends here.
        coupled: the model normalises over the batch, so it must never get a single example.
        micro_batch: ranks get whole ones where they can.
    """

    def __init__(
        self,
        splits: Splits,
        seed: int,
        augmentation: Augmentation | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        super().__init__()
        self.splits, self.seed, self.augmentation = splits, seed, augmentation
        self.order = Order(splits.train.size or 1, seed)
        self.batch_size = self.drawn_size = 1
        self.cut = 1.0
        self.position = 0
        self.limit: int | None = None
        self.ranks, self.coupled, self.micro_batch = ranks, False, 1
        self._reader: Any = None
        parts = {"train": splits.train, "val": splits.val, "test": splits.test}
        self._fingerprints = {name: part.fingerprint() for name, part in parts.items() if part}

    @property
    def population(self) -> int | None:
        return self.splits.train.size

    @property
    def smallest_batch(self) -> int:
        return self.ranks.count * (2 if self.coupled else 1)

    @property
    def wanted_size(self) -> int:
        size, block = min(self.batch_size, self.population or self.batch_size), self.order.block
        return size if size == self.population else max(size // block, 1) * block

    def draw(self) -> Batch:
        if self._reader is None:
            self._reader = self.splits.train.reader(self.order, self.position, self.ranks)
        size = self.wanted_size
        if self.limit is not None:
            size = min(size, self.limit - self.position)
        size = max(size, self.smallest_batch)
        self.cut = min(size / self.wanted_size, 1)
        if self.order.block > 1:
            size = self.order.examples_in(-(-size // self.order.block), self.position)
        batch = self._take(self._reader, size, AUGMENTATION_STREAM, self.position)
        self.position += size
        self.drawn_size = size
        return batch

    def one_pass(self, like: Tensor) -> Iterator[Batch]:
        """All training examples, as training sees them: shuffled, and augmented afresh."""
        assert self.population is not None
        # BatchNorm must meet batches like those that it trains on, and none of a single example.
        size = max(self.drawn_size, 0 if self.coupled else PASS_BATCH * self.ranks.count)
        count = max(self.population // size, 1)
        order = Order(self.population, self.seed + self.position)
        reader = self.splits.train.reader(order, 0, self.ranks)
        for index in range(count):
            size = (self.population + index) // count
            yield self.prepare(self._take(reader, size, PASS_STREAM, self.position, index), like)

    def _take(self, reader: Reader, size: int, *key: int) -> Batch:
        batch, rows = reader.take(size, 1 if self.coupled else self.micro_batch)
        if self.augmentation is None:
            return batch
        return batch._replace(inputs=self.augmentation(batch.inputs, (self.seed, *key), size, rows))

    def prepare(self, batch: Batch, like: Tensor) -> Batch:
        """Move a batch to a parameter's device, and give it the types that the model needs."""
        spec = self.splits.spec
        inputs, targets = map_tensors(lambda t: t.to(like.device, non_blocking=True), batch[:2])
        soft = targets.is_floating_point() and targets.shape[1:] == (spec.outputs,)
        targets = targets.to(like.dtype) if spec.classes is None or soft else targets.long()
        return Batch(prepare_inputs(inputs, spec, like.dtype), targets, batch.ids)

    def whole(self, split: Split, size: int, like: Tensor) -> Iterator[Batch]:
        """This rank's part of a split."""
        size = max(min(size, (split.size or size * self.ranks.count) // self.ranks.count), 1)
        return (self.prepare(batch, like) for batch in split.batches(size, self.ranks))

    def sample(self, size: int, like: Tensor) -> Batch:
        """The first training examples, the same on every rank."""
        return self.prepare(next(self.splits.train.batches(size)), like)

    def train_dataloader(self) -> _Endless:
        return _Endless(self.draw)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        assert self.trainer is not None
        return self.prepare(batch, next(self.trainer.lightning_module.parameters()))

    def close(self) -> None:
        """Stop any workers."""
        self._reader = None

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, "fingerprints": self._fingerprints}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, before in state_dict["fingerprints"].items():
            if (now := self._fingerprints.get(name, "missing")) != before:
                raise InputError(
                    f"data: the {name} data has changed since the checkpoint ({before}, now "
                    f"{now}); put it back, or start a new run"
                )
        self.position = state_dict["position"]
