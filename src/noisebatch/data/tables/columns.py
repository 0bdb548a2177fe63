"""What each column of a table holds, judged from its cells and measured on its training rows."""

import re
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from noisebatch.data.order import Ids
from noisebatch.formats.tables.cells import Floats, are_dates
from noisebatch.formats.tables.table import Parsed, Table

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
    """

    name: str
    kind: str
    mean: float = 0.0
    std: float = 1.0
    gaps: bool = False
    categories: list[str] = field(default_factory=list)

    @property
    def is_used(self) -> bool:
        return self.kind in ("number", "date", "category")

    @property
    def is_measured(self) -> bool:
        return self.kind in ("number", "date")


def is_mostly_read(table: Table, name: str, parsed: Parsed) -> bool:
    """Whether the cells that could not be read look like slips, and not like categories."""
    if not parsed.unread.any():
        return True
    read = ~np.isnan(parsed.values)
    if parsed.unread.sum() <= max(1, (1 - NEARLY_ALL) * read.sum()) < read.sum():
        return True
    codes = table.texts(name)[0]
    words, numbers = (len(np.unique(codes[rows])) for rows in (parsed.unread, read))
    return words <= (1 - NEARLY_ALL) * numbers


def measured(table: Table, name: str, kind: str, parsed: Parsed | None = None) -> Floats:
    """A column of numbers or dates, which is NaN where one is missing."""
    values, unread = parsed or (table.dates(name) if kind == "date" else table.numbers(name))
    table.refuse(name, unread, f"is not a {kind}; correct it, or add it to data.missing")
    table.refuse(name, np.isinf(values), "is not finite; correct it, or add it to data.missing")
    return values


def describe_column(table: Table, name: str, training: Ids, kind: str | None = None) -> Column:
    """`kind` is what the user says that it is, if anything."""
    if kind == "ignored":
        return Column(name, kind)
    if kind != "category":
        form = "date" if _is_dated(table, name) else "number"
        parsed = table.dates(name) if form == "date" else table.numbers(name)
        if kind or (is_mostly_read(table, name, parsed) and not np.isnan(parsed.values).all()):
            values = measured(table, name, form, parsed)
            if not kind and form == "number" and _counts_rows(name, values):
                return Column(name, "identifier")
            return _standardised(name, form, values[training])
    return _categorical(table, name, training)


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


def _standardised(name: str, kind: str, values: Floats) -> Column:
    known = values[~np.isnan(values)]
    gaps, varies = len(known) < len(values), len(known) and known.min() < known.max()
    if not len(known) or not (gaps or varies):
        return Column(name, "constant")
    return Column(name, kind, float(known.mean()), float(known.std()) if varies else 1.0, gaps)


def _categorical(table: Table, name: str, training: Ids) -> Column:
    """What occurs only once shares no input, so the model learns what to do with a new category."""
    codes, texts = category_texts(table, name)
    counts = np.bincount(codes[training], minlength=len(texts))
    filled = counts[texts != ""]
    if np.count_nonzero(counts) < 2:
        return Column(name, "constant")
    if filled.sum() >= FEW_ROWS and (filled == 1).sum() >= NEARLY_ALL * filled.sum():
        return Column(name, "identifier")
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
