"""The examples in the files and folders of a command line, and the columns that name them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch

from noisebatch.data.images.layout import scan
from noisebatch.data.spec import DataSpec
from noisebatch.errors import InputError
from noisebatch.formats.files import open_text
from noisebatch.prediction.examples import (
    TEXT_BATCH,
    Data,
    Examples,
    examples_of,
    rows_in_file,
    table_examples,
    table_from,
)


class Named(NamedTuple):
    """Examples, and what says in the output which is which.

    Attributes:
        names: a row for each example.
        positions: in each text, where the prediction of what follows it stands.
    """

    names: pd.DataFrame
    examples: Examples
    positions: torch.Tensor | None = None


def read_inputs(paths: Sequence[Path], spec: DataSpec, data: Data) -> list[Named]:
    if absent := [path for path in paths if not path.exists()]:
        raise InputError(f"{absent[0]} does not exist")
    if spec.kind == "image":
        files = [file for path in paths for file in _image_files(path)]
        return [Named(pd.DataFrame({"file": files}), examples_of(files, spec, data))]
    read = {"table": _table, "text": _lines}.get(spec.kind, _rows)
    return [read(path, spec, data) for path in paths]


def _image_files(path: Path) -> list[str]:
    files = [entry.path for entry in scan(path).images()] if path.is_dir() else [str(path)]
    if not files:
        raise InputError(f"{path} holds no image")
    return files


def _table(path: Path, spec: DataSpec, data: Data) -> Named:
    """Identifiers and ignored columns are copied, so that the result can be joined to the table."""
    table = table_from(path, spec, data)
    copied = {c["name"] for c in spec.columns or () if c["kind"] in ("identifier", "ignored")}
    own = table.frame[[name for name in table.names if name in copied]].map(str, "ignore")
    place = pd.DataFrame({"file": str(path), "line": table.frame.index}, own.index)
    own = own.rename(columns={name: f"{name} (input)" for name in (*place, "prediction")})
    return Named(pd.concat([place, own], axis=1), table_examples(table, spec))


def _rows(path: Path, spec: DataSpec, data: Data) -> Named:
    rows, lines = rows_in_file(path, spec, data)
    examples = examples_of(rows, spec, data)
    if examples.size != len(lines):
        raise InputError(
            f"{path}: expected rows of shape {spec.input_shape}, not {[*rows.shape[1:]]}"
        )
    return Named(pd.DataFrame({"file": str(path), "line": lines}), examples)


def _lines(path: Path, spec: DataSpec, data: Data) -> Named:
    """Each line's end, padded on the right, where a causal model does not look."""
    assert spec.classes is not None and spec.input_shape is not None
    context, alphabet = spec.input_shape[0], set(spec.classes)
    with open_text(path, data["encoding"], "data.encoding") as file:
        lines = {
            at: line.rstrip("\n")[-context:] for at, line in enumerate(file, 1) if line != "\n"
        }
    if not lines:
        raise InputError(f"{path} is empty")
    for number, line in lines.items():
        if unknown := set(line) - alphabet:
            raise InputError(f"{path}, line {number}: the training text had no {min(unknown)!r}")
    texts, padding = list(lines.values()), spec.classes[0]

    def take(rows: slice) -> object:
        longest = max(map(len, texts[rows]))
        padded = [text.ljust(longest, padding) for text in texts[rows]]
        return examples_of(padded, spec, data).take(slice(None))

    names = pd.DataFrame({"file": str(path), "line": list(lines), "text": texts})
    last = torch.tensor([len(text) - 1 for text in texts])
    return Named(names, Examples(len(texts), take, TEXT_BATCH), last)
