"""From examples as they are stored to what the model takes."""

from typing import Any

import torch
from torch import Tensor

from noisebatch.data.batch import Batch
from noisebatch.data.images.pixels import normalize
from noisebatch.data.spec import DataSpec
from noisebatch.data.splits import Splits
from noisebatch.tensors.nested import map_tensors
from noisebatch.tensors.norms import widen
from noisebatch.tensors.transfer import constant, upload


def prepare_inputs(inputs: Any, spec: DataSpec, dtype: torch.dtype) -> Any:
    if spec.kind == "image":
        return normalize(inputs, spec, dtype)
    if spec.kind == "text":
        return inputs.long()
    return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, inputs)


def in_own_units(outputs: Any, spec: DataSpec) -> Any:
    """A network's outputs in the units of the targets."""
    if spec.target_scale is None:
        return outputs
    rows = widen(outputs).reshape(len(outputs), -1)
    mean, std = constant(tuple(map(tuple, spec.target_scale)), rows)
    return (rows * std + mean).view(outputs.shape)


def prepare(batch: Batch, spec: DataSpec, like: Tensor) -> Batch:
    """Move a batch to a parameter's device, and give it the types that the model needs."""
    inputs, targets = map_tensors(lambda t: upload(t, like.device), batch[:2])
    soft = targets.is_floating_point() and targets.shape[1:] == (spec.outputs,)
    targets = targets.to(like.dtype) if spec.classes is None or soft else targets.long()
    return Batch(prepare_inputs(inputs, spec, like.dtype), targets, batch.ids)


def first_examples(splits: Splits, count: int, like: Tensor) -> Batch:
    """The first training examples, the same on every rank."""
    return prepare(next(splits.train.batches(count)), splits.spec, like)
