"""CSV and TSV files. The columns that are wanted show where the header is, and what divides it."""

import csv
import io
import itertools
import logging
import re
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from noisebatch.errors import InputError, some_of
from noisebatch.formats.files import open_text
from noisebatch.formats.tables.numbers import COMMA, POINT, Readings
from noisebatch.formats.tables.spelling import plain_name
from noisebatch.formats.tables.table import Dialect, Table, column_names, no_such_column, numbered

log = logging.getLogger("noisebatch")

MAX_BYTES = 2 << 30
DELIMITERS = "\t;|,"
HEAD_LINES, HEAD_CHARACTERS, HEAD_CELLS = 200, 1 << 18, 20_000
FEW_TO_ADD = 10  # among fewer rows, the last may be the sum of the others by chance
LONGEST_CELL = 1 << 24
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)


class _Layout(NamedTuple):
    delimiter: str
    header: list[str]
    header_line: int  # the last line before the rows
    lines_above: int = 0

    @property
    def filled(self) -> int:
        return sum(map(bool, self.header))


def read_delimited(
    path: Path,
    dialect: Dialect,
    wanted: Sequence[str],
    as_text: Collection[str],
    unnamed: Callable[[int], list[str]],
) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    with open_text(path, dialect.encoding, "data.encoding") as text:
        head = text.readlines(HEAD_CHARACTERS)
        if not "".join(head).strip():
            raise InputError(f"{path} is empty")
        top = head[:HEAD_LINES]
        layout = _find_header(path, top, wanted) if dialect.header else _headless(top, unnamed)
        head += text.readlines(1)  # a long header may have filled it
        body = _Body(path, layout)
        body.read(itertools.chain(head, text))
    names = column_names(str(path), layout.header, [*wanted, *as_text])
    decimal = dialect.decimal or _decimal_mark(head, layout)
    frame = pd.read_csv(
        body.content,
        sep=layout.delimiter,
        names=names,
        usecols=range(len(names)),
        dtype=dict.fromkeys(as_text, str),
        # Where a semicolon file leaves its mark open, 1.234 must stay text, to be looked at.
        decimal="," if decimal == COMMA or (not decimal and layout.delimiter == ";") else ".",
        na_values=["", *dialect.missing],
        keep_default_na=False,
        skipinitialspace=True,
        low_memory=False,
    ).set_axis(np.array(body.lines))
    totals = [body.lines[-1]] if body.ends_in_a_total() or _ends_in_sums(frame) else []
    frame = frame[:-1] if totals else frame
    if not len(frame):
        raise InputError(f"{path} has no rows")
    above = enumerate(head[: layout.lines_above], 1)
    titles = [number for number, line in above if line.strip(DELIMITERS + ' "\n')]
    if left_out := titles + body.left_out + totals:
        numbers = some_of([str(number) for number in left_out])
        log.warning("%s: left out, as a note, a header or a total: line %s", path, numbers)
    return Table(str(path), frame, dialect, "line", decimal)


def _ends_in_sums(frame: pd.DataFrame) -> bool:
    """Whether most numbers of the last row add up those above them, whatever the row is called."""
    if len(frame) <= FEW_TO_ADD:
        return False
    numbers = frame.select_dtypes("number").to_numpy(float)
    above, last = numbers[:-1], numbers[-1]
    known = np.isfinite(above)
    sums = np.isclose(last, above.sum(0, where=known), rtol=1e-3)
    sums &= np.abs(last) > above.max(0, where=known, initial=0)
    return bool(sums.sum() > np.isfinite(last).sum() / 2)


def _records(lines: Iterable[str], delimiter: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _candidates(head: list[str]) -> Iterator[_Layout]:
    for delimiter in DELIMITERS:
        with suppress(csv.Error):
            records, above = _records(head, delimiter), 0
            for cells in records:
                yield _Layout(delimiter, cells, records.line_num, above)
                above = records.line_num


def _find_header(path: Path, head: list[str], wanted: Sequence[str]) -> _Layout:
    """The first row with the most of the wanted names that is not as bare as a title."""
    names, layouts = set(map(plain_name, wanted)), list(_candidates(head))
    found = [len(names & set(map(plain_name, layout.header))) for layout in layouts]
    if not (most := max(found)):
        raise _no_header(path, wanted[0], max(layouts, key=_words).header)
    layouts = [layout for layout, count in zip(layouts, found, strict=True) if count == most]
    # Not the fullest: a header may leave the index unnamed, and a class be called as its column is.
    enough = max(2, max(layout.filled for layout in layouts) / 2)
    layout = max(layouts, key=lambda each: (min(each.filled, enough), len(each.header) > 1))
    places = {"", *numbered(len(layout.header) + 1)}
    if len(wanted) == 1 and wanted[0] in {*places, "-1"} and not places.issuperset(layout.header):
        raise InputError(f"{path} seems to have no header; if so, set data.header=false")
    return layout


def _words(layout: _Layout) -> tuple[bool, int]:
    return len(layout.header) > 1, sum(cell[:1].isalpha() for cell in layout.header)


def _no_header(path: Path, name: str, likeliest: list[str]) -> InputError:
    problem = no_such_column(str(path), name, likeliest)
    if len(likeliest) == 1:
        problem += ". Columns must be divided by commas, semicolons, tabs or bars"
    if any(re.fullmatch(r"-?\d*[.,]?\d+", cell) for cell in likeliest):
        problem += ". If it has no header, set data.header=false"
    return InputError(problem)


def _headless(head: list[str], unnamed: Callable[[int], list[str]]) -> _Layout:
    first = next((line for line in head if line.strip()), "")
    delimiter = next((each for each in DELIMITERS if each in first), ",")
    cells: list[str] = next(_records([first], delimiter), [])
    return _Layout(delimiter, unnamed(len(cells)), 0)


def _decimal_mark(head: list[str], layout: _Layout) -> str | None:
    cells = itertools.chain.from_iterable(_records(head[layout.header_line :], layout.delimiter))
    texts = list({cell.strip() for cell in itertools.islice(cells, HEAD_CELLS)})
    readings = Readings.of(texts)
    dotted = any("." in text for text in itertools.compress(texts, readings.unclear))
    return readings.mark or (POINT if dotted and layout.delimiter != ";" else None)


class _Body:
    """The lines that are rows of the table. pandas would pad a short one, and count no lines."""

    def __init__(self, path: Path, layout: _Layout) -> None:
        self.path, self.layout = path, layout
        self.content, self.lines = io.BytesIO(), array("q")
        self.left_out: list[int] = []
        self._last = [""]

    def read(self, lines: Iterable[str]) -> None:
        header = self.layout.header
        width = len(header)
        for number, text, cells in self._records_with_text(lines):
            blanks = cells.count("")
            plain = len(cells) == width and blanks < width - 1 and cells != header
            if plain or self._is_row(number, cells, len(cells) - blanks):
                self.content.write(text.encode())
                if self.content.tell() > MAX_BYTES:
                    raise InputError(f"{self.path} is over the limit of {MAX_BYTES >> 30} GiB")
                self.lines.append(number)
                self._last = cells
        if not self.lines:
            raise InputError(f"{self.path} has no rows")
        self.content.seek(0)

    def ends_in_a_total(self) -> bool:
        first = next(filter(None, self._last), "").strip()
        return bool(_TOTAL.fullmatch(first)) and self.content.getvalue().count(first.encode()) == 1

    def _records_with_text(self, lines: Iterable[str]) -> Iterator[tuple[int, str, list[str]]]:
        """Each record's first line, its text and its cells. A quoted cell may span lines."""
        pending: list[str] = []
        number = self.layout.header_line + 1

        def remembered() -> Iterator[str]:
            for line in itertools.islice(lines, self.layout.header_line, None):
                pending.append(line)
                yield line

        try:
            for cells in _records(remembered(), self.layout.delimiter, strict=True):
                yield number, "".join(pending), cells
                number += len(pending)
                pending.clear()
        except csv.Error as error:
            raise InputError(f"{self.path}, line {number}: a quote is amiss ({error})") from None

    def _is_row(self, number: int, cells: list[str], filled: int) -> bool:
        header = self.layout.header
        if not filled or not "".join(cells).strip():
            return False
        is_note = filled == 1 and (len(header) > 2 or len(cells) < len(header))
        if cells == header or is_note:
            self.left_out.append(number)
            return False
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise InputError(
                f"{self.path}, line {number}: it has {len(cells)} cells, and the header has "
                f"{len(header)}"
            )
        return True
