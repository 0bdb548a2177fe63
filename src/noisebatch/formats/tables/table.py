"""A table that has been read, and its columns as texts, numbers or dates."""

import difflib
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from noisebatch.errors import InputError, some_of
from noisebatch.formats.labels import class_names
from noisebatch.formats.tables.dates import Orders, are_dates, lack_a_century, parse_dates
from noisebatch.formats.tables.numbers import (
    COMMA,
    POINT,
    Floats,
    Readings,
    in_another_unit,
    unit_of,
)
from noisebatch.formats.tables.spelling import plain_name

MAX_COLUMNS = 100_000
SAMPLE = 1000
NO_NUMBER = {"-", "–", "—", ".", "na", "n/a", "nan", "none", "null"}
IN_FULL = "write the years in full"


@dataclass(frozen=True)
class Dialect:
    """What a file may leave unclear. These are settings of `data=table`."""

    encoding: str = "utf-8-sig"
    header: bool = True
    decimal: str | None = None
    day_first: bool | None = None
    missing: Sequence[str] = ()

    @cached_property
    def _missing_numbers(self) -> Floats:
        """Such as −999, also as a file of float32 would round them."""
        values = Readings.of(self.missing).point
        values = values[~np.isnan(values)]
        with np.errstate(over="ignore"):
            return np.append(values, values.astype(np.float32))

    def without_missing(self, values: Floats) -> Floats:
        missing = self._missing_numbers
        return np.where(np.isin(values, missing), np.nan, values) if len(missing) else values


class Parsed(NamedTuple):
    """A column's values, which are NaN where a cell is missing or is `unread`."""

    values: Floats
    unread: NDArray[np.bool_]


class Texts(NamedTuple):
    """A column's distinct texts, and each row's index into them, or −1 where it is missing."""

    codes: NDArray[np.intp]
    distinct: list[str]

    def respelled(self, spell: Callable[[str], str], missing: Collection[str] = ()) -> Texts:
        """Texts that become alike are merged, and those that become empty are missing."""
        found: dict[str, int] = {}
        merged = [
            found.setdefault(text, len(found)) if text and text not in missing else -1
            for text in map(spell, self.distinct)
        ]
        return Texts(self.by_row(np.array(merged, np.intp), -1), list(found))

    def by_row(self, of_texts: NDArray[Any], missing: object) -> NDArray[Any]:
        return np.take(np.append(of_texts, np.array(missing)), self.codes)

    def parsed(self, values: Floats) -> Parsed:
        unread = np.isnan(values)
        unread[unread] = [self.distinct[at].lower() not in NO_NUMBER for at in unread.nonzero()[0]]
        return Parsed(self.by_row(values, np.nan), self.by_row(unread, False))


def numbered(count: int) -> list[str]:
    """Names for columns that have none."""
    return [str(at) for at in range(count)]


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
    decimal: str | None = POINT

    @cached_property
    def _columns(self) -> dict[Any, pd.Series[Any]]:
        return dict(self.frame.items())  # the frame would make a new Series at every look

    @cached_property
    def _texts(self) -> dict[str, Texts]:
        return {}

    @cached_property
    def _parsed(self) -> dict[tuple[str, str | None], Parsed]:
        """By name, and by the unit of numbers or None for dates."""
        return {}

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def names(self) -> list[str]:
        return list(self.frame.columns)

    def require(self, names: Iterable[str], setting: str = "") -> None:
        if absent := [name for name in names if name not in self._columns]:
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
        return self._columns[name].dtype.kind in "iuf"

    def texts(self, name: str) -> Texts:
        if name not in self._texts:
            column = self._columns[name]
            cells = column.map(str, "ignore") if column.dtype == object else column
            codes, found = cells.array.factorize()
            names = class_names(np.asarray(found)) if self.holds_numbers(name) else found.tolist()
            self._texts[name] = Texts(codes, names).respelled(_trimmed, self.dialect.missing)
        return self._texts[name]

    def holds_dates(self, name: str) -> bool:
        if self.holds_numbers(name):
            return False
        codes, distinct = self.texts(name)
        sampled, counts = np.unique(codes[codes >= 0][:SAMPLE], return_counts=True)
        return bool(counts[are_dates(distinct[at] for at in sampled)].sum() > counts.sum() / 2)

    def unit_of(self, name: str) -> str:
        return "" if self.holds_numbers(name) else unit_of(self.texts(name).distinct[:SAMPLE])

    def numbers(self, name: str, unit: str = "") -> Parsed:
        """Each may be followed by the `unit`."""
        if self.holds_numbers(name):
            values = self.dialect.without_missing(self._columns[name].to_numpy(float))
            return Parsed(values, np.zeros(len(self), bool))
        if (name, unit) not in self._parsed:
            self._parsed[name, unit] = self._parse_numbers(name, unit)
        return self._parsed[name, unit]

    def _parse_numbers(self, name: str, unit: str) -> Parsed:
        texts = self.texts(name)
        readings = Readings.of([text.removesuffix(unit) for text in texts.distinct])
        mark = self.dialect.decimal or readings.mark or self.decimal
        if mark is None:
            problem = "may have decimals or thousands; set data.decimal to point or comma"
            self.refuse(name, texts.by_row(readings.unclear, False), problem)
        values = readings.comma if mark == COMMA else readings.point
        odd = texts.by_row(in_another_unit(texts.distinct, values), False)
        self.refuse(name, odd, "differs from the others in its currency or its % sign; convert it")
        values, unread = texts.parsed(values)
        return Parsed(self.dialect.without_missing(values), unread)

    def dates(self, name: str) -> Parsed:
        if (name, None) not in self._parsed:
            self._parsed[name, None] = self._parse_dates(name)
        return self._parsed[name, None]

    def _parse_dates(self, name: str) -> Parsed:
        texts = self.texts(name)
        distinct = pd.Series(texts.distinct, dtype="string")
        orders, day_first = Orders.of(distinct), self.dialect.day_first

        def refuse(wrong: NDArray[np.bool_], problem: str) -> None:
            self.refuse(name, texts.by_row(wrong, False), problem)

        if day_first is None:
            refuse(orders.year_first, f"may have its year first; {IN_FULL}, or set data.day_first")
            if (day_first := bool(orders.day_first.any())) == orders.month_first.any():
                problem = "may have its day or its month first; set data.day_first to true or false"
                refuse(orders.unclear, problem)
        elif orders.unclear.any():
            against = orders.month_first if day_first else orders.day_first
            refuse(against, f"does not fit data.day_first={str(day_first).lower()}")
        days = parse_dates(distinct, day_first)
        refuse(lack_a_century(distinct, days), f"may be in either century; {IN_FULL}")
        return texts.parsed(days)


def _trimmed(cell: object) -> str:
    return unicodedata.normalize("NFC", str(cell).strip())
