"""svmlight files: kept sparse, and laid out as tensors a batch at a time."""

from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from noisebatch.data.memory import MemorySplit
from noisebatch.data.order import Ids
from noisebatch.data.spec import DataSpec
from noisebatch.data.splits import Holdout, Splits
from noisebatch.formats.svmlight import read_svmlight

WIDEST_DENSE_BATCH = 2048


def as_inputs(rows: csr_array) -> Tensor | tuple[Tensor, Tensor]:
    """Narrow rows become dense. Wide ones become (indices, values), padded with zero values."""
    if rows.shape[1] <= WIDEST_DENSE_BATCH:
        return torch.from_numpy(rows.toarray())
    lengths = np.diff(rows.indptr)
    filled = np.arange(max(lengths.max(), 1)) < lengths[:, None]
    indices, values = np.zeros(filled.shape, np.int64), np.zeros(filled.shape)
    indices[filled], values[filled] = rows.indices, rows.data
    return torch.from_numpy(indices), torch.from_numpy(values)


class SparseSplit(MemorySplit):
    def matrix(self) -> csr_array:
        return self.inputs[self.members.numpy()]

    def _inputs_at(self, rows: Tensor) -> Any:
        return as_inputs(self.inputs[rows.numpy()])

    def fingerprint(self) -> str:
        arrays = (self.inputs.data, self.inputs.indices, self.inputs.indptr)
        return self._checksum(*map(torch.from_numpy, arrays))


def load(
    holdout: Holdout,
    path: str,
    val_path: str | None,
    test_path: str | None,
    task: str,
    check_indices: bool = True,
) -> Splits:
    paths = (path, val_path, test_path)
    data = read_svmlight([each for each in paths if each is not None], task, check_indices)

    def split(file: int, members: Ids | None = None) -> SparseSplit:
        return SparseSplit(data.rows[file], torch.from_numpy(data.targets[file]), members)

    labels = data.targets[0] if data.classes else np.zeros(len(data.targets[0]), np.int64)
    val, test = (None if own is None else split(i) for own, i in ((val_path, 1), (test_path, -1)))
    width, outputs = data.rows[0].shape[1], len(data.classes) if data.classes else 1
    kind: Any = "tensor" if width <= WIDEST_DENSE_BATCH else "sparse"
    spec = DataSpec(kind, [width], outputs, data.classes, first_index=data.first_index)
    train, val, test = holdout.divide(labels, partial(split, 0), val, test)
    return Splits(spec, train, val, test, data.reason, train.count_classes(spec))
