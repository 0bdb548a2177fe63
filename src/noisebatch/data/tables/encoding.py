"""A table's rows as numbers. Categories become one-hot a batch at a time, which saves memory."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from noisebatch.data.tables.columns import MOST_CATEGORIES, Column, category_texts, measured
from noisebatch.errors import some_of
from noisebatch.formats.tables.table import Table

log = logging.getLogger("noisebatch")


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
    """A missing number becomes the mean. With `warn`, categories that are new are named."""
    table.require(column.name for column in columns if column.is_used)
    numeric = [column for column in columns if column.is_measured]
    categorical = [column for column in columns if column.kind == "category"]
    width = sum(1 + column.gaps for column in numeric)
    numbers, filled = np.empty((width, len(table)), np.float32), 0
    for column in numeric:
        values = measured(table, column)
        numbers[filled] = np.nan_to_num((values - column.mean) / column.std)
        if column.gaps:
            numbers[filled + 1] = np.isnan(values)
        filled += 1 + column.gaps
    width += sum(len(column.categories) for column in categorical)
    slots = np.empty((len(categorical), len(table)), np.int32)
    for own, column in zip(slots, categorical, strict=True):
        codes, texts = category_texts(table, column.name)
        known = {text: slot for slot, text in enumerate(column.categories, filled)}
        own[:] = np.take([known.get(text, width) for text in texts], codes)
        filled += len(column.categories)
        new = [text for text in texts if text and text not in known]
        if warn and new and len(column.categories) < MOST_CATEGORIES:
            message = "%s: in the column %s, the model has learnt nothing of %s"
            log.warning(message, table.source, column.name, some_of(new))
    by_row = (torch.from_numpy(np.ascontiguousarray(part.T)) for part in (numbers, slots))
    return EncodedRows(next(by_row), next(by_row), width)
