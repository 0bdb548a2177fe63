"""What each column of a table holds, judged from its cells and measured on its training rows."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from noisebatch.data.order import Ids
from noisebatch.formats.tables.numbers import Floats
from noisebatch.formats.tables.spelling import lookalikes, plain_text, plain_value
from noisebatch.formats.tables.table import Parsed, Table, Texts

log = logging.getLogger("noisebatch")

MOST_CATEGORIES = 1000
NEARLY_ALL = 0.9
FEW_ROWS = 20  # in fewer, values are all different by chance
LARGEST = 1e38  # float32 ends soon after, and its end often stands for a missing value
ROUNDING = 1e-14  # a smaller relative spread is that of 0.1 + 0.2 and 0.3
ADVICE = "correct it, or add it to data.missing"
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|index|idx|key|no\.?|nr\.?)|column \d+|unnamed.*)|.*[a-z]I[dD]"
)


@dataclass(frozen=True)
class Column:
    """How one column becomes inputs.

    Attributes:
        kind: `number`, `date` or `category`; or, left out, `identifier`, `constant`, `ignored`
            or `target`.
        gaps: some training value is missing, so one more input says where one is.
        categories: each has an input of its own. "" stands for a missing cell.
        unit: what may follow each number, such as mm.
        place: where it stood in the training file, from 0.
    """

    name: str
    kind: str
    mean: float = 0.0
    std: float = 1.0
    gaps: bool = False
    categories: list[str] = field(default_factory=list)
    unit: str = ""
    place: int = 0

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
    codes = table.texts(name).codes
    words, numbers = (len(np.unique(codes[rows])) for rows in (parsed.unread, read))
    return words <= (1 - NEARLY_ALL) * numbers


def _parse(table: Table, column: Column) -> Parsed:
    if column.kind == "date":
        return table.dates(column.name)
    return table.numbers(column.name, column.unit)


def measured(table: Table, column: Column, advice: str = ADVICE) -> Floats:
    """A column of numbers or dates, which is NaN where one is missing."""
    values, unread = _parse(table, column)
    wanted = f"a {column.kind} of {column.unit}" if column.unit else f"a {column.kind}"
    table.refuse(column.name, unread, f"is not {wanted}; {advice}")
    table.refuse(column.name, np.isinf(values), f"is not finite; {ADVICE}")
    table.refuse(column.name, np.abs(values) > LARGEST, f"is too large; {ADVICE}")
    return values


def describe_column(table: Table, name: str, training: Ids, kind: str | None = None) -> Column:
    """`kind` is what the user says that it is, if anything."""
    if kind in ("ignored", "target"):
        return Column(name, kind)
    if kind == "category":
        return _categorical(table, name, training, plain_text)
    dated = table.holds_dates(name)
    column = Column(name, "date") if dated else Column(name, "number", unit=table.unit_of(name))
    if not (kind or column.unit or is_mostly_read(table, name, _parse(table, column))):
        return _judged_categorical(table, name, training)
    values = measured(table, column, f"{ADVICE}, or name the column in data.categorical")
    if not (kind or dated) and _counts_rows(name, values):
        return Column(name, "identifier")
    return _standardised(column, values[training])


def _counts_rows(name: str, values: Floats) -> bool:
    """Such a column often follows the order of the classes, which a model would learn."""
    if len(values) < FEW_ROWS or (values % 1 != 0).any():
        return False
    in_sequence = (np.diff(values) == 1).mean() >= NEARLY_ALL and values[0] in (0, 1)
    named = bool(_ID_NAME.fullmatch(name))
    return bool(in_sequence or (named and len(np.unique(values)) >= NEARLY_ALL * len(values)))


def _standardised(column: Column, values: Floats) -> Column:
    known = values[~np.isnan(values)]
    if not len(known):
        return Column(column.name, "constant")
    mean, std, gaps = float(known.mean()), float(known.std()), len(known) < len(values)
    if not (varies := std > ROUNDING * abs(mean)) and not gaps:
        return Column(column.name, "constant")
    return replace(column, mean=mean, std=std if varies else 1.0, gaps=gaps)


def _judged_categorical(table: Table, name: str, training: Ids) -> Column:
    column = _categorical(table, name, training, plain_value)
    if column.is_used and (alike := lookalikes(table.texts(name).distinct)):
        log.warning(
            "%s: in the column %s, %s count as one category; to keep them apart, name it in "
            "data.categorical",
            table.source,
            name,
            " and ".join(map(repr, alike)),
        )
    return column


def _categorical(table: Table, name: str, training: Ids, spell: Callable[[str], str]) -> Column:
    """What occurs only once shares no input, so the model learns what to do with a new category."""
    codes, texts = category_texts(table, name, spell)
    counts = np.bincount(codes[training], minlength=len(texts))
    filled = counts[:-1]
    if np.count_nonzero(counts) < 2:
        return Column(name, "constant")
    if filled.sum() >= FEW_ROWS and (filled == 1).sum() >= NEARLY_ALL * filled.sum():
        return Column(name, "identifier")
    repeated = sorted((-counts[at], texts[at]) for at in np.flatnonzero(counts > 1))
    kept = sorted(text for _, text in repeated[:MOST_CATEGORIES])
    return Column(name, "category", categories=kept) if kept else Column(name, "identifier")


def category_texts(table: Table, name: str, spell: Callable[[str], str] = plain_text) -> Texts:
    """The last is the empty one, which stands for a missing cell."""
    codes, texts = table.texts(name).respelled(spell)
    return Texts(codes % (len(texts) + 1), [*texts, ""])
