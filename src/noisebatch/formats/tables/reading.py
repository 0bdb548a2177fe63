"""A table from a CSV, TSV, Parquet or NumPy file, or from memory."""

import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from noisebatch.errors import InputError, NoisebatchError
from noisebatch.formats.tables.delimited import MAX_BYTES, read_delimited
from noisebatch.formats.tables.table import MAX_COLUMNS, Dialect, Table, column_names, numbered

PARQUET, NUMPY = (".parquet", ".pq"), (".npy", ".npz")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


def read_table(
    path: Path,
    dialect: Dialect,
    wanted: Sequence[str],
    as_text: Collection[str] = (),
    unnamed: Callable[[int], list[str]] = numbered,
) -> Table:
    """`wanted` are columns that it should have. Those `as_text` are never taken for numbers.

    `unnamed` gives the names for so many columns, if the file has none.
    """
    suffix = path.suffix.lower()
    if suffix in (*WORKBOOKS, ".zip"):
        advice = "unpack it" if suffix == ".zip" else "save its sheet as CSV"
        raise InputError(f"{path} is not CSV, TSV, Parquet or NumPy; {advice}")
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES >> 30} GiB")
    if suffix not in (*PARQUET, *NUMPY):
        return read_delimited(path, dialect, wanted, as_text, unnamed)
    with _reading(path):
        frame = pd.read_parquet(path) if suffix in PARQUET else frame_of(load_arrays(path))
    return table_of(str(path), frame, dialect, [*wanted, *as_text], unnamed)


def table_of(
    source: str,
    frame: pd.DataFrame,
    dialect: Dialect,
    wanted: Sequence[str],
    unnamed: Callable[[int], list[str]] = numbered,
) -> Table:
    if not len(frame):
        raise InputError(f"{source} has no rows")
    if any(name is not None and name not in frame for name in frame.index.names):
        frame = frame.reset_index()
    header = list(map(str, frame.columns))
    header = unnamed(len(header)) if header == numbered(len(header)) else header
    frame = frame.set_axis(column_names(source, header, wanted), axis=1)
    for name, durations in frame.select_dtypes("timedelta").items():
        frame[name] = durations.dt.total_seconds()
    return Table(source, frame.set_axis(pd.RangeIndex(1, len(frame) + 1)), dialect)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except NoisebatchError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def load_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """By name. The one array of an `.npy` file has none."""
    with _reading(path), path.open("rb") as file:
        content = np.load(file)
        return {"": content} if isinstance(content, np.ndarray) else dict(content)


def frame_of(arrays: Mapping[str, NDArray[Any]]) -> pd.DataFrame:
    """Arrays side by side. The columns of an array X are X0, X1 and so on."""
    if len({array.shape[:1] for array in arrays.values()} - {()}) != 1:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise ValueError(f"its arrays must have one row for each example, but it has {shapes}")
    frames = []
    for name, array in ((name, array) for name, array in arrays.items() if array.ndim):
        rows = array if array.dtype.names else array.reshape(len(array), -1)
        if rows[:1].size > MAX_COLUMNS:
            raise ValueError(f"it has more than the limit of {MAX_COLUMNS:,} columns")
        frame = pd.DataFrame(rows.astype("f4") if rows.dtype == "f2" else rows).add_prefix(name)
        frames.append(frame.set_axis([name], axis=1) if name and frame.shape[1] == 1 else frame)
    return pd.concat(frames, axis=1)
