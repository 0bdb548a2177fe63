"""Whatever a user hands a trained model, as examples in the form that its data was stored in."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_array, issparse
from torch import Tensor

from noisebatch.data.images.decoding import Decoder, ImageSource
from noisebatch.data.sources.sparse import as_inputs
from noisebatch.data.spec import DataSpec
from noisebatch.data.tables.columns import Column
from noisebatch.data.tables.encoding import encode
from noisebatch.errors import InputError
from noisebatch.formats.svmlight import read_features, read_svmlight
from noisebatch.formats.tables.reading import NUMPY, load_arrays, read_table, table_of
from noisebatch.formats.tables.table import Dialect, Table

Data = dict[str, Any]  # a run's `data` settings
BATCH_NUMBERS, LARGEST_BATCH, TEXT_BATCH = 1 << 21, 4096, 256


class Examples(NamedTuple):
    """`take` gives some of them, and `batch` is how many a pass should have."""

    size: int
    take: Callable[[slice], Any]
    batch: int


def examples_of(inputs: Any, spec: DataSpec, data: Data) -> Examples:
    if isinstance(inputs, np.ndarray) and spec.kind != "table":
        inputs = inputs.tolist() if inputs.dtype.kind in "OU" else torch.tensor(inputs)
    if spec.kind == "table":
        return table_examples(table_from(inputs, spec, data), spec)
    if spec.kind == "image":
        return _images(inputs, spec)
    if spec.kind == "text":
        ids = inputs if isinstance(inputs, Tensor) else _ids(inputs, spec)
        return Examples(len(ids), ids.__getitem__, TEXT_BATCH)
    if isinstance(inputs, str | Path):
        inputs = rows_in_file(Path(inputs), spec, data)[0]
    return (
        _sparse(inputs, spec) if issparse(inputs) or spec.kind == "sparse" else _own(inputs, spec)
    )


def _batched(count: int, take: Callable[[slice], Any], spec: DataSpec) -> Examples:
    if not count:
        raise InputError("there is no example to predict")
    fitting = (
        TEXT_BATCH if spec.kind == "sparse" else BATCH_NUMBERS // np.prod(spec.input_shape or 1)
    )
    return Examples(count, take, int(np.clip(fitting, 1, LARGEST_BATCH)))


def table_from(inputs: Any, spec: DataSpec, data: Data) -> Table:
    """Columns are found by name or, where they have no names, by their order."""
    columns = sorted((Column(**column) for column in spec.columns or ()), key=lambda c: c.place)
    dialect = Dialect(**{field.name: data[field.name] for field in fields(Dialect)})
    used = [column.name for column in columns if column.is_used]
    given = [column.name for column in columns if column.kind != "target"]
    by_count = {len(names): names for names in (used, given, [each.name for each in columns])}

    def unnamed(count: int) -> list[str]:
        if count not in by_count:
            raise InputError(f"expected rows of {len(given)} values, not of {count}")
        return by_count[count]

    if isinstance(inputs, str | Path):
        texts = [column.name for column in columns if not column.is_measured]
        return read_table(Path(inputs), dialect, used, texts, unnamed)
    frame = pd.DataFrame(inputs.cpu().numpy() if isinstance(inputs, Tensor) else inputs)
    return table_of("the input", frame, dialect, used, unnamed)


def table_examples(table: Table, spec: DataSpec) -> Examples:
    rows = encode(table, [Column(**column) for column in spec.columns or ()])
    return _batched(len(table), rows.inputs, spec)


def rows_in_file(path: Path, spec: DataSpec, data: Data) -> tuple[Any, Sequence[int]]:
    """The examples of an svmlight or NumPy file, and their lines or rows, counted from 1."""
    if path.suffix.lower() in NUMPY:
        array, *others = load_arrays(path).values()
        if others or array.dtype.kind not in "biuf" or not array.ndim:
            raise InputError(f"{path} must hold one array of numbers, with a row for each example")
        return torch.from_numpy(array), range(1, len(array) + 1)
    if data["name"] != "svmlight":
        raise InputError(f"{path}: a model of your own Dataset takes an .npy file of its inputs")
    first = spec.first_index
    if first is None:  # format 1 did not store it
        paths = [data[key] for key in ("path", "val_path", "test_path") if data[key]]
        task = "classification" if spec.classes else "regression"
        first = read_svmlight(paths, task, check_indices=False).first_index
    return read_features(path, first, spec.features("linear"), data["check_indices"])


def _sparse(inputs: Any, spec: DataSpec) -> Examples:
    rows = csr_array(inputs)
    if list(rows.shape[1:]) != spec.input_shape:
        raise InputError(f"expected rows of shape {spec.input_shape}, not {rows.shape[1:]}")
    return _batched(rows.shape[0], lambda part: as_inputs(rows[part]), spec)


def _own(inputs: Any, spec: DataSpec) -> Examples:
    """What has the form of the training inputs is cut into batches. The rest is left whole."""
    if isinstance(inputs, pd.DataFrame):
        inputs = torch.tensor(inputs.to_numpy())
    if spec.input_shape and isinstance(inputs, list) and inputs and isinstance(inputs[0], list):
        inputs = torch.tensor(inputs)
    if isinstance(inputs, Tensor) and inputs.ndim and list(inputs.shape[1:]) == spec.input_shape:
        return _batched(len(inputs), inputs.__getitem__, spec)
    return Examples(1, lambda _: inputs, 1)


def _ids(texts: Sequence[str], spec: DataSpec) -> Tensor:
    assert spec.classes is not None and spec.input_shape is not None
    context, ids = spec.input_shape[0], {letter: at for at, letter in enumerate(spec.classes)}
    if isinstance(texts, str) or len({*map(len, texts)}) != 1 or len(texts[0]) > context:
        raise InputError(f"expected a list of strings of one length, at most {context}")
    if unknown := set("".join(texts)) - ids.keys():
        raise InputError(f"the training text did not have the character {min(unknown)!r}")
    return torch.tensor([[ids[letter] for letter in text] for text in texts])


def _images(images: Tensor | ImageSource | Sequence[ImageSource], spec: DataSpec) -> Examples:
    shape = spec.image_shape("this")
    listed = [images] if isinstance(images, ImageSource) else images
    if isinstance(listed, list | tuple) and all(isinstance(each, ImageSource) for each in listed):
        decode = Decoder(shape[1], shape[0], spec.fit, spec.levels)

        def decoded(rows: slice) -> Tensor:
            files = all(isinstance(each, str | Path) for each in listed[rows])
            with ThreadPoolExecutor(torch.get_num_threads() if files else 1) as pool:
                return torch.from_numpy(np.stack(list(pool.map(decode, listed[rows]))))

        return _batched(len(listed), decoded, spec)
    if not isinstance(images, Tensor) or images.shape[1:] != shape:
        raise InputError(
            f"expected a list of files or PIL images, or a tensor shaped (N, *{shape})"
        )
    if images.is_floating_point():
        if images.min() < 0 or images.max() > 1:
            raise InputError("floating-point images must lie between 0 and 1, as they are")
        images = images * 255
    pixels = images.permute(0, 2, 3, 1)
    return _batched(len(pixels), lambda rows: pixels[rows].contiguous(), spec)
