"""A table's rows as numbers. Categories become one-hot a batch at a time, which saves memory."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from noisebatch.data.tables.columns import MOST_CATEGORIES, Column, category_texts, measured
from noisebatch.errors import some_of
from noisebatch.formats.tables.spelling import plain_value
from noisebatch.formats.tables.table import Table

log = logging.getLogger("noisebatch")

FAR_OUT = 10  # standard deviations on average, where the training rows have at most 1


@dataclass(frozen=True)
class EncodedRows:
    """The standardised numbers, which the categories' inputs follow.

    Attributes:
        slots: for each categorical column, the input that is 1, or `width` where none is.
    """

    numbers: Tensor
    slots: Tensor
    width: int

    def inputs(self, rows: Tensor | slice) -> Tensor:
        numbers = self.numbers[rows]
        if not self.slots.shape[1]:
            return numbers
        inputs = functional.pad(numbers, (0, self.width + 1 - numbers.shape[1]))
        return inputs.scatter_(1, self.slots[rows].long(), 1)[:, :-1]


def encode(table: Table, columns: Sequence[Column], warn: bool = True) -> EncodedRows:
    """A missing number becomes the mean. With `warn`, what training did not have is named."""
    table.require(column.name for column in columns if column.is_used)
    numeric = [column for column in columns if column.is_measured]
    categorical = [column for column in columns if column.kind == "category"]
    width = sum(1 + column.gaps for column in numeric)
    numbers, filled = np.empty((width, len(table)), np.float32), 0
    unlike: dict[str, list[str]] = defaultdict(list)
    for column in numeric:
        values = (measured(table, column) - column.mean) / column.std
        gaps = np.isnan(values)
        numbers[filled] = np.where(gaps, 0, values)
        if column.gaps:
            numbers[filled + 1] = gaps
        elif warn and gaps.any():
            unlike["missing, so the training mean stands in"].append(column.name)
        if warn and np.abs(numbers[filled]).mean() > FAR_OUT:
            unlike["far outside the training values; check the unit"].append(column.name)
        filled += 1 + column.gaps
    width += sum(len(column.categories) for column in categorical)
    slots = np.empty((len(categorical), len(table)), np.int32)
    for own, column in zip(slots, categorical, strict=True):
        codes, texts = category_texts(table, column.name)
        exact = {text: slot for slot, text in enumerate(column.categories, filled)}
        alike = {plain_value(text): slot for text, slot in exact.items()}
        found = [exact.get(text, alike.get(plain_value(text), width)) for text in texts]
        own[:] = np.take(found, codes)
        filled += len(column.categories)
        new = [texts[at] or "an empty cell" for at in np.unique(codes[own == width])]
        if warn and new and len(column.categories) < MOST_CATEGORIES:
            message = "%s: in the column %s, the model has learnt nothing of %s"
            log.warning(message, table.source, column.name, some_of(new))
    for problem, names in unlike.items():
        log.warning("%s: some values of %s are %s", table.source, some_of(names), problem)
    by_row = (torch.from_numpy(np.ascontiguousarray(part.T)) for part in (numbers, slots))
    return EncodedRows(next(by_row), next(by_row), width)
