"""A table with a target column."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noisebatch.data.memory import MemorySplit
from noisebatch.data.order import Ids
from noisebatch.data.spec import DataSpec
from noisebatch.data.splits import Holdout, Splits
from noisebatch.data.tables.columns import MOST_CATEGORIES, Column, describe_column
from noisebatch.data.tables.encoding import encode
from noisebatch.data.tables.targets import are_numbers, has_target, read_targets
from noisebatch.errors import InputError, some_of
from noisebatch.formats.files import transient_bar
from noisebatch.formats.tables.reading import load_arrays, read_table
from noisebatch.formats.tables.spelling import plain_name
from noisebatch.formats.tables.table import Dialect, Table

log = logging.getLogger("noisebatch")


class TableSplit(MemorySplit):
    def _inputs_at(self, rows: Tensor) -> Any:
        return self.inputs.inputs(rows)

    def fingerprint(self) -> str:
        return self._checksum(self.inputs.numbers, self.inputs.slots)


def load(
    holdout: Holdout,
    path: str,
    target: str,
    val_path: str | None = None,
    test_path: str | None = None,
    *,
    task: str = "auto",
    ignore: Sequence[str] = (),
    numeric: Sequence[str] = (),
    categorical: Sequence[str] = (),
    columns: list[dict[str, Any]] | None = None,
    **dialect: Any,
) -> Splits:
    """`columns` are those of an earlier run, whose weights expect them as they were."""
    said = {"ignored": ignore, "number": numeric, "category": categorical}
    kinds = {name: kind for kind, names in said.items() for name in names}
    described = [Column(**column) for column in columns or ()]
    texts = [*categorical, *(each.name for each in described if each.kind == "category")]
    table, target = _read(path, target, Dialect(**dialect), texts)
    table.require(kinds, "data: ")
    numbers = are_numbers(table, target, task)
    tables = [_with_targets(table, target, numbers)]
    found = read_targets(tables, target, task, numbers)
    labels = found.values[0] if found.classes else np.zeros(len(tables[0]), np.int64)
    if described:
        _check_against_earlier(table, described, kinds, target)
    else:
        training = holdout.deal(labels, val_path is not None, test_path is not None)[0]
        described = _describe(tables[0], training, kinds | {target: "target"})
    in_file_order = sorted(described, key=lambda column: column.place)
    _check_columns(table.source, target, in_file_order)
    if held_out := [each for each in (val_path, test_path) if each is not None]:
        texts = [column.name for column in described if column.kind == "category"]
        others = (_read(each, target, table.dialect, texts)[0] for each in held_out)
        tables += [_with_targets(other, target, numbers) for other in others]
        found = read_targets(tables, target, task, numbers)
    rows = [encode(each, described, warn=at > 0 or bool(columns)) for at, each in enumerate(tables)]

    def split(file: int, members: Ids | None = None) -> TableSplit:
        return TableSplit(rows[file], torch.tensor(found.values[file]), members)

    val, test = (None if own is None else split(i) for own, i in ((val_path, 1), (test_path, -1)))
    train, val, test = holdout.divide(labels, lambda members: split(0, members), val, test)
    spec = DataSpec("table", [rows[0].width], len(found.classes or [target]), found.classes)
    spec = replace(spec, target=target, columns=[vars(column) for column in described])
    counts = train.count_classes(spec)
    return Splits(spec, train, val, test, found.reason, counts, tuple(_notes(in_file_order)))


def _read(path: str, target: str, dialect: Dialect, texts: Sequence[str]) -> tuple[Table, str]:
    """The table, and the name of its target, which may be a place or a file of its own."""
    table = read_table(Path(path), dialect, [target], [target, *texts])
    if target.endswith(".npy"):
        values = load_arrays(Path(target).expanduser())[""]
        if values.size != len(table) or values.shape[:1] != (len(table),):
            raise InputError(f"data.target: {target} must have one value for each row of {path}")
        table = replace(table, frame=table.frame.assign(**{target: values.ravel()}))
    if target == "-1" and target not in table.names:
        target = table.names[-1]
    table.require([target], "data.target: ")
    return table, target


def _describe(table: Table, training: Ids, kinds: dict[str, str]) -> list[Column]:
    """Sorted by what they hold, so that neither their order nor a lack of names matters."""
    names = transient_bar("Measuring", iterable=table.names, unit=" columns")
    columns = [
        replace(describe_column(table, name, training, kinds.get(name)), place=place)
        for place, name in enumerate(names)
    ]
    return sorted(columns, key=lambda each: (each.std, each.categories, plain_name(each.name)))


def _check_against_earlier(
    table: Table, columns: Sequence[Column], kinds: dict[str, str], target: str
) -> None:
    """The weights of an earlier run fix which columns are inputs, and of what kind."""
    asked = kinds | {target: "target"}
    for column in columns:
        kind = "number" if column.is_measured else column.kind
        if column.is_used and asked.get(column.name, kind) != kind:
            raise InputError(
                f"data: {column.name} was an input of the run that this one starts from, so it "
                f"must stay a {column.kind}"
            )
    known = {target, *(column.name for column in columns)}
    if new := [name for name in table.names if name not in known and kinds.get(name) != "ignored"]:
        message = "%s: left out, since the run that this one starts from had no such column: %s"
        log.warning(message, table.source, some_of(new))


def _with_targets(table: Table, target: str, numbers: bool) -> Table:
    if len(absent := table.frame.index[~(present := has_target(table, target, numbers))]):
        message = "%s: left out, since %s is empty or in data.missing: %s %s"
        places = some_of(absent.astype(str).tolist())
        log.warning(message, table.source, target, table.counted_in, places)
    return table.rows(present)


def _check_columns(source: str, target: str, columns: Sequence[Column]) -> None:
    if identifiers := [column.name for column in columns if column.kind == "identifier"]:
        log.warning(
            "%s: left out as an identifier or free text, since nearly every row has its own "
            "value: %s. To use such a column of numbers, name it in data.numeric",
            source,
            some_of(identifiers),
        )
    if not any(column.is_used for column in columns):
        raise InputError(f"data.path: {source} has no column to predict {target} from")


def _notes(columns: Sequence[Column]) -> Iterator[str]:
    kinds = {"numbers": "number", "dates": "date", "categories": "category"}
    remarks = {label: [c.name for c in columns if c.kind == kind] for label, kind in kinds.items()}
    remarks |= {
        f"cut to their {MOST_CATEGORIES:,} commonest categories": [
            c.name for c in columns if len(c.categories) == MOST_CATEGORIES
        ],
        "with missing values": [c.name for c in columns if c.gaps or "" in c.categories],
        "left out, since they never vary": [c.name for c in columns if c.kind == "constant"],
    }
    yield from (f"{remark}: {some_of(names, 12)}" for remark, names in remarks.items() if names)
