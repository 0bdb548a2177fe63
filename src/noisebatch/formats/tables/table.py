"""A table that has been read, and its columns as texts, numbers or dates."""

import difflib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from noisebatch.errors import InputError, some_of
from noisebatch.formats.labels import class_names
from noisebatch.formats.tables import cells
from noisebatch.formats.tables.cells import Floats

MAX_COLUMNS = 100_000
UNIT_SAMPLE = 1000


@dataclass(frozen=True)
class Dialect:
    """What a file may leave unclear. These are settings of `data=table`."""

    encoding: str = "utf-8-sig"
    header: bool = True
    decimal: str | None = None
    day_first: bool | None = None
    missing: Sequence[str] = ()


class Parsed(NamedTuple):
    """A column's values, which are NaN where a cell is missing or is `unread`."""

    values: Floats
    unread: NDArray[np.bool_]


def plain_name(name: object) -> str:
    """What spellings of one column's name have in common."""
    return unicodedata.normalize("NFC", " ".join(str(name).split())).casefold()


def column_names(source: str, header: Iterable[object], wanted: Iterable[str]) -> list[str]:
    """The header's names, spelled as the `wanted` ones are."""
    names = [" ".join(str(name).split()) or f"column {at}" for at, name in enumerate(header, 1)]
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{source} has more than the limit of {MAX_COLUMNS:,} columns")
    exact = set(wanted)
    spellings = {plain_name(name): name for name in exact - set(names)}
    names = [name if name in exact else spellings.get(plain_name(name), name) for name in names]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{source} has two columns called {some_of(twice)}; rename one")
    return names


def no_such_column(source: str, name: str, names: Sequence[str]) -> str:
    close = difflib.get_close_matches(name, names, n=1, cutoff=0.8)
    hint = f"did you mean {close[0]}?" if close else f"it has {some_of(names, 20)}"
    return f"{source} has no column {name}; {hint}"


@dataclass(frozen=True)
class Table:
    """Cells as pandas read them, and what is known of their source.

    Attributes:
        frame: its index is each row's place in the source.
        counted_in: what such a place is called.
        decimal: the mark that the source's numbers show, if they show one.
    """

    source: str
    frame: pd.DataFrame
    dialect: Dialect
    counted_in: str = "row"
    decimal: str | None = cells.POINT

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def names(self) -> list[str]:
        return list(self.frame.columns)

    def require(self, names: Iterable[str], setting: str = "") -> None:
        if absent := [name for name in names if name not in self.frame]:
            raise InputError(setting + no_such_column(self.source, absent[0], self.names))

    def rows(self, kept: NDArray[np.bool_]) -> Table:
        return self if kept.all() else replace(self, frame=self.frame[kept])

    def place(self, row: int) -> str:
        return f"{self.source}, {self.counted_in} {self.frame.index[row]}"

    def refuse(self, name: str, wrong: NDArray[np.bool_], problem: str) -> None:
        """Name the first cell that is wrong, if any is."""
        if wrong.any():
            cell = str(self.frame[name].iloc[row := int(wrong.argmax())])
            raise InputError(f"{self.place(row)}: {cell[:40]!r} in the column {name} {problem}")

    def holds_numbers(self, name: str) -> bool:
        return self.frame[name].dtype.kind in "iuf"

    def texts(self, name: str) -> tuple[NDArray[Any], pd.Series[str]]:
        """Each row's index into the column's distinct texts, or −1 where it is missing."""
        column = self.frame[name]
        codes, found = pd.factorize(column if column.dtype != object else column.astype("string"))
        names = class_names(found.to_numpy()) if self.holds_numbers(name) else found
        texts = pd.Series(names).astype("string").str.strip().str.normalize("NFC")
        merged, distinct = pd.factorize(texts.mask(texts.isin(["", *self.dialect.missing])))
        return np.append(merged, -1)[codes], pd.Series(distinct, dtype="string")

    def has_digits(self, name: str) -> bool:
        if self.holds_numbers(name):
            return True
        return bool(self.frame[name].astype("string").str.contains(r"\d").any())

    def unit_of(self, name: str) -> str:
        return "" if self.holds_numbers(name) else cells.unit_of(self.texts(name)[1][:UNIT_SAMPLE])

    def numbers(self, name: str, unit: str = "") -> Parsed:
        """Each may be followed by the `unit`."""
        if self.holds_numbers(name):
            values = self.frame[name].to_numpy(float, na_value=np.nan)
            return Parsed(values, np.zeros(len(self), bool))
        codes, texts = self.texts(name)
        texts = texts.str.removesuffix(unit) if unit else texts
        shown, unclear = cells.decimal_marks(texts)
        mark = self.dialect.decimal or (min(shown) if len(shown) == 1 else self.decimal)
        if mark is None:
            self.refuse(
                name,
                _by_row(unclear, codes, False),
                "may have decimals or thousands; set data.decimal to point or comma",
            )
        return _parsed(cells.parse_numbers(texts, mark or cells.POINT), codes, texts)

    def dates(self, name: str) -> Parsed:
        codes, texts = self.texts(name)
        shown, unclear = cells.day_orders(texts)
        if (day_first := self.dialect.day_first) is None and len(shown) != 1:
            self.refuse(
                name,
                _by_row(unclear, codes, False),
                "may have its day or its month first; set data.day_first to true or false",
            )
        values = cells.parse_dates(texts, any(shown) if day_first is None else day_first)
        return _parsed(values, codes, texts)


def _by_row(of_texts: NDArray[Any], codes: NDArray[Any], missing: object) -> NDArray[Any]:
    return np.take(np.append(of_texts, np.array(missing)), codes)


def _parsed(values: Floats, codes: NDArray[Any], texts: pd.Series[str]) -> Parsed:
    unread = np.isnan(values) & ~texts.str.lower().isin(cells.NO_NUMBER).to_numpy(bool)
    return Parsed(_by_row(values, codes, np.nan), _by_row(unread, codes, False))
