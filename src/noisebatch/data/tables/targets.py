"""A table's target column, as classes or as real numbers."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from noisebatch.data.tables.columns import FEW_ROWS, Column, is_mostly_read, measured
from noisebatch.errors import InputError
from noisebatch.formats.labels import FEW_CLASSES, Verdict, class_names, judge_labels
from noisebatch.formats.tables.spelling import lookalikes
from noisebatch.formats.tables.table import Table

_CODE = re.compile(r"0\d+|\d{16,}")


class Targets(NamedTuple):
    """For each table, indices into `classes` or, where that is None, real numbers."""

    values: list[NDArray[Any]]
    classes: list[str] | None
    reason: str


def are_numbers(table: Table, target: str, task: str) -> bool:
    """Codes are words: 007, or one with more digits than a float keeps."""
    if task == "regression" or table.holds_numbers(target):
        return True
    if task == "auto" and (unit := table.unit_of(target)):
        raise InputError(
            f"data.target: the numbers in {target} have the unit {unit}; remove it or, if they "
            "are classes, set data.task=classification"
        )
    parsed = table.numbers(target)
    if np.isnan(parsed.values).all() or any(map(_CODE.fullmatch, table.texts(target).distinct)):
        return False
    return is_mostly_read(table, target, parsed) if task == "auto" else not parsed.unread.any()


def has_target(table: Table, target: str, numbers: bool) -> NDArray[np.bool_]:
    if numbers:
        present = ~np.isnan(measured(table, Column(target, "number")))
    else:
        present = table.texts(target).codes >= 0
    if not present.any():
        raise InputError(f"data.target: in {table.source}, the column {target} is empty")
    return present


def read_targets(tables: Sequence[Table], target: str, task: str, numbers: bool) -> Targets:
    """The first table is the training one. Every row has a target."""
    labels = [
        table.numbers(target).values if numbers else _words(table, target) for table in tables
    ]
    values = np.unique(labels[0])
    if len(values) < 2:
        raise InputError(f"data.target: in {tables[0].source}, every row has {target} {values[0]}")
    are_classes, reason = judge_labels(labels[0], task, tables[0].place)
    if are_classes and task == "auto":
        are_classes, reason = _second_look(target, values) or (are_classes, reason)
    if not are_classes:
        return Targets(labels, None, reason)
    for table, own in zip(tables[1:], labels[1:], strict=True):
        table.refuse(target, ~np.isin(own, values), "is a class that no training row has")
    return Targets([np.searchsorted(values, own) for own in labels], class_names(values), reason)


def _words(table: Table, target: str) -> NDArray[Any]:
    codes, texts = table.texts(target)
    if len(texts) > max(FEW_ROWS, len(table) / 2):
        raise InputError(
            f"data.target: {target} has {len(texts):,} different texts in {len(table):,} rows, "
            f"such as {texts[0][:40]!r}, so they are neither classes nor numbers"
        )
    return np.take(np.array(texts), codes)


def _second_look(target: str, values: NDArray[Any]) -> Verdict | None:
    """In a table, many whole numbers are more often ages or counts than classes."""
    if values.dtype.kind != "f":
        if alike := lookalikes(values.tolist()):
            raise InputError(
                f"data.target: {target} has both {alike[0]} and {alike[1]}; spell them alike or, "
                "if they are two classes, set data.task=classification"
            )
    elif len(values) > FEW_CLASSES:
        if values[0] in (0, 1) and (np.diff(values) == 1).all():
            raise InputError(
                f"data.target: {target} has the whole numbers from {values[0]:g} to "
                f"{values[-1]:g}, which may be classes or amounts; set data.task to "
                "classification or regression"
            )
        return Verdict(False, f"the labels are {len(values):,} numbers, and not class indices")
    return None
