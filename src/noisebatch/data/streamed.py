"""Data that is read as it is needed, by workers or not.

Workers load parcels of a fixed size, and the main process regroups them. A new batch size therefore
holds for the very next step, however far ahead the workers have read.
"""

import itertools
import random
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from noisebatch.data.batch import Batch
from noisebatch.data.collation import STACK, Collator
from noisebatch.data.memory import DirectReader
from noisebatch.data.order import Ids, Order
from noisebatch.data.splits import Reader
from noisebatch.data.workers import start_method
from noisebatch.errors import STOP_SIGNALS, InputError
from noisebatch.tensors.nested import map_tensors, tensors_in
from noisebatch.tensors.partition import Partition
from noisebatch.tensors.random_streams import random_streams_restored
from noisebatch.tensors.ranks import ALONE, Ranks

PARCEL = 64


@contextmanager
def seeded(*key: int) -> Iterator[None]:
    """Give the data set's random transforms a stream that depends only on the key."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    with random_streams_restored():
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield


def concatenate(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    columns = zip(*map(tensors_in, batches), strict=True)
    return cast(Batch, map_tensors(lambda _: torch.cat(next(columns)), batches[0]))


class Regrouper:
    """Cuts a series of parcels, which all ranks read whole, into batches of any size."""

    def __init__(self, parcels: Iterable[Batch], skip: int, ranks: Ranks) -> None:
        self._parcels, self._skip, self._ranks = iter(parcels), skip, ranks
        self._held: list[Batch] = []

    def take(self, count: int, unit: int = 1) -> tuple[Batch, slice]:
        rows = self._ranks.rows(count, unit)
        return self._next(count).rows(rows), rows

    def _next(self, count: int) -> Batch:
        start, self._skip = self._skip, 0
        while sum(parcel.size for parcel in self._held) < start + count:
            self._held.append(next(self._parcels))
        held = concatenate(self._held)
        self._held = [held.rows(slice(start + count, None))] if held.size > start + count else []
        return held.rows(slice(start, start + count))


class DealtRegrouper(Regrouper):
    """For parcels of one rank's own examples, dealt in turn: workers cannot know the batches."""

    def __init__(self, parcels: Iterable[Batch], position: int, span: int, ranks: Ranks) -> None:
        skipped = range(ranks.index, position % span, ranks.count)
        super().__init__(parcels, len(skipped), ranks)
        self._position = position

    def take(self, count: int, unit: int = 1) -> tuple[Batch, slice]:
        first = (self._ranks.index - self._position) % self._ranks.count
        self._position += count
        rows = slice(first, count, self._ranks.count)
        return self._next(len(range(count)[rows])), rows


def _leave_signals_to_the_parent(_: int) -> None:
    # A terminal or a scheduler signals the whole process group, and the step must still finish.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _unchanged(parcel: Any) -> Any:
    return parcel


def _load(parcels: Dataset[Batch], keys: Iterable[Any] | None, workers: int) -> Iterator[Batch]:
    yield from DataLoader(
        parcels,
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        multiprocessing_context=start_method(workers),
        collate_fn=_unchanged,
        prefetch_factor=4 if workers else None,
        worker_init_fn=_leave_signals_to_the_parent,
        generator=torch.Generator(),  # or starting the loader would draw from the global stream
    )


class StreamedSplit(Dataset[Batch]):
    """The examples `members` of a data set that can be indexed."""

    def __init__(
        self,
        dataset: Any,
        members: Ids,
        workers: int,
        description: str = "",
        parcel: int = PARCEL,
        collate: Collator = STACK,
    ) -> None:
        self.dataset, self.members, self.workers = dataset, members, workers
        self.description, self.parcel, self.collate = description, parcel, collate

    @property
    def size(self) -> int:
        return len(self.members)

    def __getitem__(self, key: tuple[tuple[int, ...], Ids]) -> Batch:
        seed, ids = key
        with seeded(*seed):
            examples = [self.dataset[row] for row in self.members[ids].tolist()]
            return self.collate(examples, torch.from_numpy(ids))

    def part(self, ids: Ids) -> StreamedSplit:
        return StreamedSplit(
            self.dataset, self.members[ids], self.workers, "", self.parcel, self.collate
        )

    def reader(self, order: Order, position: int, ranks: Ranks = ALONE) -> Reader:
        # A user's function may pad each parcel to another length, so it gets whole batches.
        if self.collate.function or (ranks.count > 1 and not self.workers):
            return DirectReader(lambda at, ids: self[(order.seed, at), ids], order, position, ranks)
        span = self.parcel * ranks.count
        keys = (
            (
                (order.seed, n * ranks.count + ranks.index),
                order.ids(n * span, span)[ranks.index :: ranks.count],
            )
            for n in itertools.count(position // span)
        )
        return DealtRegrouper(_load(self, keys, self.workers), position, span, ranks)

    def batches(self, size: int, ranks: Ranks = ALONE) -> Iterator[Batch]:
        own = list(Partition(self.size, size))[ranks.index :: ranks.count]
        keys = (((rows.start,), np.arange(rows.start, rows.stop)) for rows in own)
        return _load(self, keys, self.workers if self.size > 4 * size else 0)

    def fingerprint(self) -> str:
        return f"{self.size} examples{self.description}"


class IterableSplit:
    """An IterableDataset, less its first `held_out` examples. It keeps its own order."""

    size = None

    def __init__(
        self, dataset: Iterable[Any], held_out: int, workers: int, collate: Collator = STACK
    ) -> None:
        self.dataset, self.held_out, self.collate = dataset, held_out, collate
        # Several workers would each read the whole stream, unless it shards itself.
        self.workers = min(workers, 1)

    def one_epoch(self, *key: int, parcel: int = PARCEL, skip: int = 0) -> Iterator[Batch]:
        with seeded(*key):
            examples = iter(self.dataset)
            next(itertools.islice(examples, skip, skip), None)
        for start in itertools.count(0, parcel):
            with seeded(*key, start + 1):
                taken = list(itertools.islice(examples, parcel))
            if not taken:
                return
            yield self.collate(taken, torch.arange(start, start + len(taken)))

    def leading(self, count: int) -> Batch:
        """The first examples, as every epoch of a split with `held_out` examples begins."""
        with seeded(0):
            examples = list(itertools.islice(self.dataset, count))
        if not examples:
            raise InputError("data._target_: the stream is empty")
        return self.collate(examples, torch.arange(len(examples)))

    def reader(self, order: Order, position: int, ranks: Ranks = ALONE) -> Regrouper:
        return Regrouper(_load(_Epochs(self, order.seed, position), None, self.workers), 0, ranks)

    def batches(self, size: int, ranks: Ranks = ALONE) -> Iterator[Batch]:
        every = self.one_epoch(0, parcel=size, skip=self.held_out)
        return itertools.islice(every, ranks.index, None, ranks.count)

    def fingerprint(self) -> str:
        return "a stream"


class _Epochs(IterableDataset[Batch]):
    def __init__(self, split: IterableSplit, seed: int, position: int) -> None:
        self.split, self.seed, self.position = split, seed, position

    def __iter__(self) -> Iterator[Batch]:
        behind, held_out = self.position, self.split.held_out  # a stream resumes by rereading
        for number in itertools.count():
            # With one key for all epochs, the same examples lead each time and stay held out.
            key, empty = (0,) if held_out else (self.seed, number), True
            for parcel in self.split.one_epoch(*key, skip=held_out):
                empty = False
                if behind < parcel.size:
                    yield parcel.rows(slice(behind, None))
                behind = max(behind - parcel.size, 0)
            if empty:
                raise InputError("data._target_: the stream gave no example to train on")
