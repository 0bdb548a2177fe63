"""The user's own Dataset or IterableDataset of (input, target) pairs or of dicts."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, TensorDataset

from noisebatch.data.batch import Batch
from noisebatch.data.collation import STACK, Collator, refuse_copied_labels
from noisebatch.data.memory import MemorySplit
from noisebatch.data.order import Ids
from noisebatch.data.spec import IGNORED, DataSpec
from noisebatch.data.splits import Holdout, Split, Splits
from noisebatch.data.streamed import IterableSplit, StreamedSplit, seeded
from noisebatch.data.survey import SPLIT_WORDS, Survey, survey
from noisebatch.errors import InputError
from noisebatch.tensors.nested import tensors_in

MAX_CLASSES = 1_000_000


def load(
    holdout: Holdout,
    train: Any,
    val: Any = None,
    test: Any = None,
    *,
    task: str = "auto",
    num_classes: int | None = None,
    stream_holdout: int = 512,
    workers: int = 0,
    allow_nan: bool = False,
    collate: Collator = STACK,
    own_loss: bool = False,
) -> Splits:
    """With `own_loss`, a negative label is left for that loss to interpret."""
    if collate.function and (workers or isinstance(train, IterableDataset)):
        raise InputError(
            "data.collate_fn needs a Dataset with a length, and data.workers=0: a batch's size is "
            "known only when it is due"
        )
    val, test = (None if own is None else _whole(own, workers, collate) for own in (val, test))
    if isinstance(train, IterableDataset):
        wanted = ((val, holdout.val_fraction), (test, holdout.test_fraction))
        sizes = [stream_holdout if given is None and part else 0 for given, part in wanted]
        training, held_val, held_test = _hold_out_of_stream(train, sizes, workers, collate)
        splits = (training, val or held_val, test or held_test)
    else:
        part = partial(_part, train, workers=workers, collate=collate)
        splits = holdout.divide(np.zeros(_length(train), np.int64), part, val, test)
    sample = next(splits[0].batches(2))
    spec, reason = _first_spec(sample, task)
    if isinstance(sample.inputs, Mapping) or sample.targets.ndim == 2:
        spec = _for_dicts(spec, train, collate, None if own_loss else sample)
    found = Splits(spec, *splits, reason)
    names = _given_names(train, sample.targets, num_classes) if spec.classes is not None else None
    classify, labels_unknown = spec.classes is not None, spec.classes is not None and not names
    surveys = {
        name: survey(name, split, classify, labels_unknown or name != "train", allow_nan)
        for name, split in found.by_name.items()
    }
    unchecked = tuple(name for name, seen in surveys.items() if not (seen.whole or allow_nan))
    found = replace(found, unchecked=unchecked)
    return _with_classes(found, surveys, names, own_loss) if classify else found


def _length(dataset: Any) -> int:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(
            f"data._target_: {type(dataset).__name__} is neither an IterableDataset nor a Dataset "
            "with __len__ and __getitem__"
        )
    return len(dataset)


def _for_dicts(spec: DataSpec, dataset: Any, collate: Collator, sample: Batch | None) -> DataSpec:
    """If the examples are dicts, say so in the spec, and check the sample's labels."""
    with seeded(0):
        first = next(iter(dataset)) if isinstance(dataset, IterableDataset) else dataset[0]
        if not isinstance(collate.stack([first]), Mapping):
            return spec
    if sample is not None:
        refuse_copied_labels(sample)
    return replace(spec, by_keyword=True)


def _part(dataset: Any, members: Ids, workers: int, collate: Collator) -> Split:
    plain = type(dataset).__getitem__ is TensorDataset.__getitem__ and not collate.function
    if plain and len(dataset.tensors) == 2:
        inputs, targets = (tensor.detach() for tensor in dataset.tensors)
        return MemorySplit(inputs, targets, members)
    return StreamedSplit(dataset, members, workers, collate=collate)


def _whole(dataset: Any, workers: int, collate: Collator) -> Split:
    if isinstance(dataset, IterableDataset):
        return IterableSplit(dataset, 0, workers, collate)
    if not _length(dataset):
        raise InputError("data.val and data.test must not be empty")
    return _part(dataset, np.arange(len(dataset)), workers, collate)


def _hold_out_of_stream(
    dataset: Any, sizes: list[int], workers: int, collate: Collator
) -> tuple[Split, Split | None, Split | None]:
    """The stream's first examples become the validation and test data."""
    stream = IterableSplit(dataset, sum(sizes), workers, collate)
    if not stream.held_out:
        return stream, None, None
    first, again = (stream.leading(stream.held_out + 1) for _ in range(2))
    if first.size <= stream.held_out:
        raise InputError(
            f"data.stream_holdout: the stream has only {first.size} examples, and "
            f"{stream.held_out} are to be held out; lower it"
        )
    if not all(map(torch.equal, tensors_in(first), tensors_in(again), strict=False)):
        raise InputError(
            "data._target_: the stream starts differently each time it is read, so examples held "
            "out from it would be trained on; give data.val and data.test, or set "
            "data.val_fraction=0 data.test_fraction=0"
        )
    examples = [first.rows(torch.tensor(row))[:2] for row in range(stream.held_out)]
    parts = np.split(np.arange(stream.held_out), [sizes[0]])
    val, test = (StreamedSplit(examples, part, 0) if len(part) else None for part in parts)
    return stream, val, test


def _first_spec(sample: Batch, task: str) -> tuple[DataSpec, str]:
    """The spec with its classes still empty, and the reason for its task."""
    if not isinstance(sample.targets, Tensor):
        raise InputError("data._target_: a target must be a number or a tensor")
    shape = list(sample.inputs.shape[1:]) if isinstance(sample.inputs, Tensor) else None
    real, reason = task == "regression", "data.task says so"
    if task == "auto":
        real = sample.targets.is_floating_point()
        reason = f"the targets are {'floating-point' if real else 'whole'} numbers"
    return DataSpec("tensor", shape, sample.targets[0].numel(), None if real else []), reason


def _given_names(dataset: Any, targets: Tensor, num_classes: int | None) -> list[str] | None:
    if targets.is_floating_point() and targets.ndim == 2:  # one-hot or soft
        num_classes = num_classes or max(targets.shape[1], 2)
    names = getattr(dataset, "classes", None)
    if names is None or num_classes not in (None, len(names)):
        names = range(num_classes or 0)
    return [str(name) for name in names] or None


def _with_classes(
    splits: Splits, surveys: dict[str, Survey], names: list[str] | None, own_loss: bool
) -> Splits:
    seen = {label for found in surveys.values() for label in found.labels} - {IGNORED}
    if (largest := max(seen | {1})) >= MAX_CLASSES:
        raise InputError(
            f"data._target_: a target of {largest} cannot be a class; set data.task=regression"
        )
    signed = seen == {-1, 1} and (names is None or len(names) == 2)
    labels = [-1, 1] if signed else list(range(len(names) if names else largest + 1))
    for name, found in surveys.items():
        if not own_loss and (unknown := found.labels.keys() - {*labels, IGNORED}):
            raise InputError(
                f"data: the {SPLIT_WORDS[name]} data has the label {min(unknown)}, but the "
                f"{len(labels):,} classes count from 0; renumber them, or set data.task=regression"
            )
    training, classes = surveys["train"], names or [str(label) for label in labels]
    return replace(
        splits,
        spec=replace(splits.spec, outputs=len(classes), classes=classes, signed=signed),
        counts=[training.labels[label] for label in labels],
        notes=() if training.whole else (f"the counts are of {training.examples:,} examples",),
    )
