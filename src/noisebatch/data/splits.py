"""Training, validation and test data, and how examples are dealt among them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from noisebatch.data.batch import Batch
from noisebatch.data.order import Ids, Order
from noisebatch.data.spec import DataSpec
from noisebatch.errors import InputError
from noisebatch.tensors.ranks import ALONE, Ranks


class Reader(Protocol):
    def take(self, count: int, unit: int = 1) -> tuple[Batch, slice]:
        """This rank's part of the next examples of an endless series of epochs, and its place.

        Where it can, a rank gets whole `unit`s, so that the micro-batches are those of one process.
        """


class Split(Protocol):
    @property
    def size(self) -> int | None:
        """None for a stream."""

    def reader(self, order: Order, position: int, ranks: Ranks = ALONE) -> Reader:
        """Shuffled epochs, starting after `position` examples."""

    def batches(self, size: int, ranks: Ranks = ALONE) -> Iterator[Batch]:
        """This rank's batches of one epoch, in order."""

    def fingerprint(self) -> str:
        """Changes when the data does, as far as that can be told cheaply."""


@runtime_checkable
class Indexed(Split, Protocol):
    """A split of known size."""

    def part(self, ids: Ids) -> Split:
        """Some of its examples."""


@dataclass(frozen=True)
class Splits:
    """A data set, and what was found in reading it.

    Attributes:
        reason: why the task is classification, or regression.
        counts: each class's training examples.
        notes: anything else that the run should say.
        unchecked: the splits that were too large to search for NaN at first.
    """

    spec: DataSpec
    train: Split
    val: Split | None
    test: Split | None
    reason: str = ""
    counts: list[int] | None = None
    notes: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()

    @property
    def by_name(self) -> dict[str, Split]:
        parts = {"train": self.train, "val": self.val, "test": self.test}
        return {name: part for name, part in parts.items() if part is not None}


@dataclass(frozen=True)
class Holdout:
    """The parts of the training examples to hold out, where a data set has none of its own.

    The choice depends on `split_seed` alone, so runs with other seeds share their held-out data.
    """

    val_fraction: float = 0.1
    test_fraction: float = 0.1
    split_seed: int = 0

    def divide[S: Split](
        self, labels: Ids, part: Callable[[Ids], S], val: S | None = None, test: S | None = None
    ) -> tuple[S, S | None, S | None]:
        """The three splits. `part` makes one from examples; those that are given are kept."""
        train_ids, *held = self.deal(labels, val is not None, test is not None)
        held_val, held_test = (part(ids) if len(ids) else None for ids in held)
        return part(train_ids), val or held_val, test or held_test

    def deal(self, labels: Ids, has_val: bool, has_test: bool) -> tuple[Ids, Ids, Ids]:
        """Disjoint training, validation and test ids, with each class in proportion."""
        val, test = (
            0 if given or not fraction else max(1, round(fraction * len(labels)))
            for given, fraction in ((has_val, self.val_fraction), (has_test, self.test_fraction))
        )
        if len(labels) - val - test < 2:
            raise InputError(
                f"the data has {len(labels)} examples, which leaves fewer than 2 to train on; add "
                "some, or lower data.val_fraction and data.test_fraction"
            )
        shuffled = np.random.default_rng(self.split_seed).permutation(len(labels))
        by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
        counts = np.unique(labels, return_counts=True)[1]
        rank = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
        # Each class's last example sorts last, so it always trains.
        order = by_class[np.argsort((rank + 1) / np.repeat(counts, counts), kind="stable")]
        test_ids, val_ids, train_ids = map(np.sort, np.split(order, [test, test + val]))
        return train_ids, val_ids, test_ids
