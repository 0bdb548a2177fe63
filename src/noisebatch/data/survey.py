"""A look through a user's own data set before training: its labels, its scale, and any NaN."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass

import torch

from noisebatch.data.batch import Batch
from noisebatch.data.memory import MemorySplit
from noisebatch.data.order import Order
from noisebatch.data.splits import Split
from noisebatch.data.streamed import PARCEL
from noisebatch.errors import InputError
from noisebatch.tensors.nested import tensors_in

BATCH, FIRST_BATCHES = 256, 17
SCALE_SAMPLE = 4096
SPLIT_WORDS = {"train": "training", "val": "validation", "test": "test"}


def refuse_non_finite(name: str, split: Split, batch: Batch) -> None:
    for part, tensors in (("input", batch.inputs), ("target", batch.targets)):
        for tensor in tensors_in(tensors):
            if tensor.is_floating_point() and not (finite := tensor.isfinite()).all():
                position = int(batch.ids[int((~finite).nonzero()[0, 0])])
                index = int(split.members[position]) if hasattr(split, "members") else position
                raise InputError(
                    f"data: in the {SPLIT_WORDS[name]} data, the {part} of example {index} holds "
                    f"{tensor[~finite][0]}; correct it or, if the model expects that, set "
                    "data.allow_nan=true"
                )


@dataclass(frozen=True)
class Survey:
    """What was seen of one split.

    Attributes:
        whole: every example was seen.
        labels: how often each target occurred, if they were counted.
    """

    examples: int
    whole: bool
    labels: Counter[int]


def survey(name: str, split: Split, count_labels: bool, in_full: bool, allow_nan: bool) -> Survey:
    """Read the split if that is cheap or is asked for `in_full`, and otherwise its beginning."""
    examples, labels = 0, Counter[int]()
    in_full = isinstance(split, MemorySplit) or (in_full and split.size is not None)
    for batch in itertools.islice(split.batches(BATCH), None if in_full else FIRST_BATCHES):
        examples += batch.size
        if not allow_nan:
            refuse_non_finite(name, split, batch)
        if count_labels:
            values, counts = torch.unique(_labels(batch.targets), return_counts=True)
            labels.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
    return Survey(examples, examples == split.size, labels)


def target_scale(split: Split) -> list[list[float]]:
    """Each target's mean and standard deviation, from a sample where examples must be loaded."""
    if isinstance(split, MemorySplit):
        targets = split.targets[split.members]
    else:
        reader = split.reader(Order(split.size or 1, 0), 0)
        count = math.ceil(min(split.size or SCALE_SAMPLE, SCALE_SAMPLE) / PARCEL)
        targets = torch.cat([reader.take(PARCEL)[0].targets for _ in range(count)])
    rows = targets.reshape(len(targets), -1).double()
    mean = rows.nanmean(0)
    std = (rows - mean).square().nanmean(0).sqrt()
    return [mean.nan_to_num().tolist(), torch.where(std > 0, std, 1).tolist()]


def _labels(targets: torch.Tensor) -> torch.Tensor:
    if not targets.is_floating_point():
        return targets.long()
    one_hot = targets.ndim == 2 and targets.shape[1] > 1
    return targets.argmax(1) if one_hot else targets.round().long()
