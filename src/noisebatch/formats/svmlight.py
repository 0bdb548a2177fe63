"""Files in the svmlight (LIBSVM) format, kept sparse. Free of torch."""

import logging
import zlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.datasets import load_svmlight_file

from noisebatch.errors import InputError
from noisebatch.formats.files import open_text
from noisebatch.formats.labels import class_names, judge_labels

log = logging.getLogger("noisebatch")

MAX_INDEX = 100_000_000
SURELY_SEEN = 20  # a feature that should occur this often is not absent by chance


@dataclass(frozen=True)
class SparseData:
    """Files that share their features and classes.

    Attributes:
        rows: each file's examples, in float64.
        targets: each file's indices into `classes` or, where that is None, its real targets.
        first_index: the index in the files of column 0.
        reason: why the targets are classes, or are not.
    """

    rows: list[csr_array]
    targets: list[NDArray[Any]]
    classes: list[str] | None
    first_index: int
    reason: str

    @property
    def checksum(self) -> str:
        checksum = zlib.crc32(ascii(self.classes).encode())
        for rows, targets in zip(self.rows, self.targets, strict=True):
            for part in (rows.data, rows.indices, rows.indptr, targets):
                checksum = zlib.crc32(part.data, checksum)
        return f"{checksum:08x}"

    @property
    def labels(self) -> NDArray[Any]:
        """The classes as the file has them: numbers, or else words."""
        names = self.classes or []
        return np.array(names, float if all(map(_is_number, names)) else str)


def read_svmlight(
    paths: Sequence[str | Path], task: str = "auto", check_indices: bool = True
) -> SparseData:
    """Read the training file, and then any held-out ones."""
    files = [_File(Path(path)) for path in paths]
    for file in files[1:] if check_indices else ():
        _check_indices(files[0], file)
    first = 0 if any(file.rows_with_index_0 for file in files) else 1
    width = max(first + 1, *(file.rows.shape[1] for file in files)) - first
    rows = [file.features(first, width) for file in files]
    # One word among numbers is more likely a header or a typing error than a class.
    words = task != "regression" and not any(map(_is_number, set(files[0].labels)))
    labels = [np.array(file.labels) if words else file.numbers() for file in files]
    are_classes, reason = judge_labels(labels[0], task, files[0].place)
    if not are_classes:
        return SparseData(rows, labels, None, first, reason)
    if len(values := np.unique(labels[0])) < 2:
        raise InputError(f"{paths[0]}: every example has the label {files[0].labels[0]}")
    for file, own in zip(files, labels, strict=True):
        file.refuse_rows(~np.isin(own, values), "no training example has this label")
    targets = [np.searchsorted(values, own) for own in labels]
    return SparseData(rows, targets, class_names(values), first, reason)


def read_features(
    path: Path, first_index: int, width: int, check_indices: bool = True
) -> tuple[csr_array, Sequence[int]]:
    """Rows for a model that was trained already, and their lines. They need no label."""
    file = _File(path, needs_labels=False)
    end, has_0 = file.rows.shape[1], bool(file.rows_with_index_0)
    if check_indices and (has_0 if first_index else not has_0 and end == width + 1):
        raise InputError(
            f"{path} seems to count its features from {1 - first_index}, and the training file "
            f"counted from {first_index}; if they count alike, set data.check_indices=false"
        )
    if end > first_index + width:
        log.warning(
            "%s: features past %d are left out: training had none", path, first_index + width - 1
        )
    file.rows.resize(len(file.labels), first_index + width)
    return csr_array(file.rows)[:, first_index:], file.line_numbers


def _check_indices(training: _File, held_out: _File) -> None:
    """Refuse a pair of files of which one counts its features from 0, and the other from 1."""
    expected = training.rows_with_index_0 * len(held_out.labels) / len(training.labels)
    shifted = held_out.rows.shape[1] == training.rows.shape[1] + 1
    if held_out.rows_with_index_0 and not expected:
        has, lacks = held_out, training
    elif expected and not held_out.rows_with_index_0 and (shifted or expected >= SURELY_SEEN):
        has, lacks = training, held_out
    else:
        return
    raise InputError(
        f"{has.path} has a feature index 0 and {lacks.path} has none, so one seems to count from 0 "
        "and the other from 1; if they count alike, set data.check_indices=false"
    )


def _is_number(label: str) -> bool:
    try:
        float(label)
    except ValueError:
        return False
    return True


class _File:
    """Feeds scikit-learn's parser one line at a time, so that an error can name its line."""

    def __init__(self, path: Path, needs_labels: bool = True) -> None:
        self.path, self._needs_labels = path, needs_labels
        self.labels: list[str] = []
        self.line_numbers = array("q")
        try:
            with open_text(path, "utf-8-sig") as self._lines:
                self.rows = load_svmlight_file(self, zero_based=True)[0]
        except InputError:
            raise
        except OverflowError:
            raise self._fault(-1, f"a feature index is over the limit of {MAX_INDEX:,}") from None
        except ValueError as error:
            raise self._fault(-1, f"expected `label index:value ...` ({error})") from None
        if not self.labels:
            raise InputError(f"{path} holds no example")
        self._refuse_entries(~np.isfinite(self.rows.data), "a value is not a finite number")
        self._refuse_entries(
            self.rows.indices > MAX_INDEX, f"a feature index is over the limit of {MAX_INDEX:,}"
        )

    @property
    def rows_with_index_0(self) -> int:
        return int((self.rows.indices == 0).sum())

    def features(self, first_index: int, width: int) -> csr_array:
        parts = (self.rows.data, self.rows.indices - first_index, self.rows.indptr)
        return csr_array(parts, (len(self.labels), width))

    def place(self, row: int) -> str:
        return f"{self.path}, line {self.line_numbers[row]}"

    def read(self) -> bytes:
        """The parser knows an open file by this method, though it only iterates."""
        return b"\n".join(self)

    def __iter__(self) -> Iterator[bytes]:
        for number, line in enumerate(self._lines, 1):
            # A comment starts after the label, so that a class may be called C#.
            if (parts := line.split(maxsplit=1)) and not parts[0].startswith("#"):
                if ":" in parts[0] and not self._needs_labels:
                    parts = ["0", line]
                self.line_numbers.append(number)
                self.labels.append(label := parts[0])
                if ":" in label or "," in label:
                    raise ValueError(f"the line must start with one label, not {label[:40]!r}")
                yield f"0 {''.join(parts[1:])}".encode()

    def numbers(self) -> NDArray[np.float64]:
        parsed = {label: float(label) if _is_number(label) else np.nan for label in {*self.labels}}
        numbers = np.array([parsed[label] for label in self.labels])
        self.refuse_rows(~np.isfinite(numbers), "the label is not a finite number")
        return numbers

    def refuse_rows(self, wrong: NDArray[np.bool_], problem: str) -> None:
        if wrong.any():
            raise self._fault(int(wrong.argmax()), problem)

    def _refuse_entries(self, wrong: NDArray[np.bool_], problem: str) -> None:
        if wrong.any():
            row = np.searchsorted(self.rows.indptr, wrong.argmax(), side="right") - 1
            raise self._fault(int(row), problem)

    def _fault(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.place(row)}: {problem}")
