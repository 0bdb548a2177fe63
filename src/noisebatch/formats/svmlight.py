"""Files in the svmlight (LIBSVM) format, kept sparse. Free of torch."""

import bz2
import gzip
import logging
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.datasets import load_svmlight_file

from noisebatch.errors import InputError

log = logging.getLogger("noisebatch")

MAX_INDEX = 100_000_000
FEW_CLASSES = 10
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}


@dataclass(frozen=True)
class SparseData:
    """Files that share their features and classes.

    Attributes:
        rows: each file's examples, in float64.
        targets: each file's indices into `classes` or, where that is None, its real targets.
        first_index: the index in the files of column 0.
    """

    rows: list[csr_array]
    targets: list[NDArray[Any]]
    classes: list[str] | None
    first_index: int

    @property
    def labels(self) -> NDArray[Any]:
        """The classes as the file has them: numbers, or else words."""
        names = self.classes or []
        return np.array(names, float if all(map(_is_number, names)) else str)


def read_svmlight(paths: Sequence[str | Path], task: str = "auto") -> SparseData:
    """Read the training file, and then any held-out ones.

    With `task="auto"`, labels are classes if they are words, if there are just two, or if they are
    whole numbers that either all repeat or number at most ten. Other labels are real targets.
    """
    files = [_File(Path(path)) for path in paths]
    first = 0 if any((file.rows.indices == 0).any() for file in files) else 1
    width = max(first + 1, *(file.rows.shape[1] for file in files)) - first
    rows = [
        csr_array((own.data, own.indices - first, own.indptr), (own.shape[0], width))
        for own in (file.rows for file in files)
    ]
    # One word among numbers is more likely a header or a typing error than a class.
    words = task != "regression" and not any(map(_is_number, set(files[0].labels)))
    labels = [np.array(file.labels) if words else file.numbers() for file in files]
    values, counts = np.unique(labels[0], return_counts=True)
    if task == "auto" and not words and len(values) != 2:
        whole = bool((values % 1 == 0).all())
        repeated = len(values) <= FEW_CLASSES or counts.min() > 1
        task = "classification" if whole and repeated else "regression"
        if whole and (len(values) > FEW_CLASSES or counts.min() == 1):
            log.warning("%s: taking the labels for %s; data.task overrides this", paths[0], task)
    if task == "regression":
        return SparseData(rows, labels, None, first)
    if len(values) < 2:
        raise InputError(f"{paths[0]}: every example has the label {files[0].labels[0]}")
    for file, own in zip(files, labels, strict=True):
        file.refuse_rows(~np.isin(own, values), "no training example has this label")
    classes = [str(value) if words else str(value).removesuffix(".0") for value in values]
    return SparseData(rows, [np.searchsorted(values, own) for own in labels], classes, first)


def _is_number(label: str) -> bool:
    try:
        float(label)
    except ValueError:
        return False
    return True


class _File:
    """Feeds scikit-learn's parser one line at a time, so that an error can name its line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.labels: list[str] = []
        self._line_numbers = array("q")
        try:
            with _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as text:
                self._lines: Iterable[str] = text
                self.rows = load_svmlight_file(self, zero_based=True)[0]
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            raise InputError(f"cannot read {path} as svmlight text in UTF-8: {error}") from error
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

    def read(self) -> bytes:
        """The parser knows an open file by this method, though it only iterates."""
        return b"\n".join(self)

    def __iter__(self) -> Iterator[bytes]:
        for number, line in enumerate(self._lines, 1):
            # A comment starts after the label, so that a class may be called C#.
            if (parts := line.split(maxsplit=1)) and not parts[0].startswith("#"):
                self._line_numbers.append(number)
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
        return InputError(f"{self.path}, line {self._line_numbers[row]}: {problem}")
