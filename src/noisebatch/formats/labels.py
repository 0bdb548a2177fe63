"""Whether a file's labels are classes or real targets, and how a run says so."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from noisebatch.errors import InputError, some_of

FEW_CLASSES = 10
STRAY_PART = 0.01  # odd labels are slips if they are this rare,
SETTLED_CLASS = 5  # and every other label has this many examples
MOST_SHOWN = 20


class Verdict(NamedTuple):
    are_classes: bool
    reason: str


def judge_labels(labels: NDArray[Any], task: str, place: Callable[[int], str]) -> Verdict:
    """`labels` are numbers or words, and `place` says where one of them stands in its file."""
    if task != "auto":
        return Verdict(task == "classification", "data.task says so")
    if labels.dtype.kind != "f":
        return Verdict(True, "the labels are words")
    values, positions, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if len(values) == 2:
        return Verdict(True, "there are just two labels")
    fractional = values % 1 != 0
    odd = fractional | ((counts == 1) & (len(values) > FEW_CLASSES))
    if not odd.any():
        return Verdict(True, f"the labels are {len(values):,} whole numbers")
    rare = counts[odd].sum() <= max(1, STRAY_PART * len(labels))
    if rare and (~odd).sum() > 1 and counts[~odd].min() >= SETTLED_CLASS:
        row = int(odd[positions].argmax())
        raise InputError(
            f"{place(row)}: the label {labels[row]:g} stands out among {(~odd).sum():,} classes; "
            "correct it, or set data.task to classification or regression"
        )
    if fractional.any():
        return Verdict(False, "the labels are not whole numbers")
    return Verdict(False, f"the labels are {len(values):,} numbers, of which some occur only once")


def class_names(values: NDArray[Any]) -> list[str]:
    return [str(v).removesuffix(".0") if values.dtype.kind == "f" else str(v) for v in values]


def describe_task(
    reason: str, classes: Sequence[str] | None, counts: Sequence[int] | None
) -> dict[str, str]:
    """The first lines of a run, by their headings."""
    lines = {"Task": f"{'regression' if classes is None else 'classification'}, since {reason}"}
    if classes is not None and counts is not None:
        shown = [name if name.strip() and name.isprintable() else repr(name) for name in classes]
        pairs = [f"{name} ({count:,})" for name, count in zip(shown, counts, strict=True)]
        lines["Classes"] = some_of(pairs, MOST_SHOWN)
    return lines
