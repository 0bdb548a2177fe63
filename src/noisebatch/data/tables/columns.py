"""What each column of a table holds, judged from its cells and measured on its training rows."""

import logging
import re
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from noisebatch.data.order import Ids
from noisebatch.formats.tables.cells import Floats, are_dates, lookalikes
from noisebatch.formats.tables.table import Parsed, Table

log = logging.getLogger("noisebatch")

MOST_CATEGORIES = 1000
NEARLY_ALL, SAMPLE = 0.9, 1000
FEW_ROWS = 20  # in fewer, values are all different by chance
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|index|idx|key|no\.?|nr\.?)|column \d+|unnamed.*)|.*[a-z]I[dD]"
)


@dataclass(frozen=True)
class Column:
    """How one column becomes inputs.

    Attributes:
        kind: `number`, `date` or `category`; or, left out, `identifier`, `constant` or `ignored`.
        gaps: some training value is missing, so one more input says where one is.
        categories: each has an input of its own. "" stands for a missing cell.
        unit: what may follow each number, such as mm.
    """

    name: str
    kind: str
    mean: float = 0.0
    std: float = 1.0
    gaps: bool = False
    categories: list[str] = field(default_factory=list)
    unit: str = ""

    @property
    def is_used(self) -> bool:
        return self.kind in ("number", "date", "category")

    @property
    def is_measured(self) -> bool:
        return self.kind in ("number", "date")


def is_mostly_read(table: Table, name: str, parsed: Parsed) -> bool:
    """Whether the cells that could not be read look like slips, and not like categories."""
    read = ~np.isnan(parsed.values)
    if not (read.any() and parsed.unread.any()):
        return bool(read.any())
    if parsed.unread.sum() <= max(1, (1 - NEARLY_ALL) * read.sum()) < read.sum():
        return True
    codes = table.texts(name)[0]
    words, numbers = (len(np.unique(codes[rows])) for rows in (parsed.unread, read))
    return words <= (1 - NEARLY_ALL) * numbers


def _parse(table: Table, column: Column) -> Parsed:
    if column.kind == "date":
        return table.dates(column.name)
    return table.numbers(column.name, column.unit)


def measured(table: Table, column: Column, parsed: Parsed | None = None) -> Floats:
    """A column of numbers or dates, which is NaN where one is missing."""
    values, unread = parsed or _parse(table, column)
    wanted = f"a {column.kind} of {column.unit}" if column.unit else f"a {column.kind}"
    advice = "correct it, or add it to data.missing"
    table.refuse(column.name, unread, f"is not {wanted}; {advice}")
    table.refuse(column.name, np.isinf(values), f"is not finite; {advice}")
    return values


def describe_column(table: Table, name: str, training: Ids, kind: str | None = None) -> Column:
    """`kind` is what the user says that it is, if anything."""
    if kind == "ignored":
        return Column(name, kind)
    if kind == "category" or not (kind or table.has_digits(name)):
        return _categorical(table, name, training)
    dated = _is_dated(table, name)
    column = Column(name, "date") if dated else Column(name, "number", unit=table.unit_of(name))
    parsed = _parse(table, column)
    if not (kind or column.unit or is_mostly_read(table, name, parsed)):
        return _categorical(table, name, training)
    values = measured(table, column, parsed)
    if not (kind or dated) and _counts_rows(name, values):
        return Column(name, "identifier")
    return _standardised(column, values[training])


def _is_dated(table: Table, name: str) -> bool:
    if table.holds_numbers(name):
        return False
    sample = table.frame[name].dropna()[:SAMPLE].astype("string").str.strip()
    return bool(are_dates(sample).sum() > len(sample) / 2)


def _counts_rows(name: str, values: Floats) -> bool:
    """Such a column often follows the order of the classes, which a model would learn."""
    if len(values) < FEW_ROWS or (values % 1 != 0).any():
        return False
    in_sequence = (np.diff(values) == 1).mean() >= NEARLY_ALL and values[0] in (0, 1)
    named = bool(_ID_NAME.fullmatch(name))
    return bool(in_sequence or (named and len(np.unique(values)) >= NEARLY_ALL * len(values)))


def _standardised(column: Column, values: Floats) -> Column:
    known = values[~np.isnan(values)]
    gaps, varies = len(known) < len(values), len(known) and known.min() < known.max()
    if not len(known) or not (gaps or varies):
        return Column(column.name, "constant")
    std = float(known.std()) if varies else 1.0
    return replace(column, mean=float(known.mean()), std=std, gaps=gaps)


def _categorical(table: Table, name: str, training: Ids) -> Column:
    """What occurs only once shares no input, so the model learns what to do with a new category."""
    codes, texts = category_texts(table, name)
    counts = np.bincount(codes[training], minlength=len(texts))
    filled = counts[texts != ""]
    if np.count_nonzero(counts) < 2:
        return Column(name, "constant")
    if filled.sum() >= FEW_ROWS and (filled == 1).sum() >= NEARLY_ALL * filled.sum():
        return Column(name, "identifier")
    if alike := lookalikes(pd.Series(texts[:-1], dtype="string")):
        message = "%s: in the column %s, %s count as different categories; spell them alike if not"
        log.warning(message, table.source, name, " and ".join(map(repr, alike)))
    repeated = sorted((-counts[at], texts[at]) for at in np.flatnonzero(counts > 1))
    kept = sorted(text for _, text in repeated[:MOST_CATEGORIES])
    return Column(name, "category", categories=kept) if kept else Column(name, "identifier")


def category_texts(table: Table, name: str) -> tuple[Ids, NDArray[np.object_]]:
    """Each row's index into the texts, of which the last is the empty one."""
    codes, texts = table.texts(name)
    # Spreadsheets write TRUE where Python wrote True.
    texts = texts.mask(texts.str.lower().isin(["true", "false"]), texts.str.lower())
    merged, distinct = texts.factorize()
    return np.append(merged, len(distinct))[codes], np.append(np.asarray(distinct, object), "")
