"""Where the examples lie: in a batch, and in a layer's tensors."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from noisebatch.errors import InputError
from noisebatch.tensors.nested import map_tensors, tensors_in


@dataclass(frozen=True)
class RowLayout:
    """The axis that holds the examples: alone, or flattened as (B, T) or as (T, B)."""

    axis: int
    part: Literal["whole", "outer", "inner"]

    @staticmethod
    def candidates(row_shape: torch.Size, examples: int) -> list["RowLayout"]:
        axes = range(len(row_shape))
        layouts = [RowLayout(axis, part) for part in ("whole", "outer", "inner") for axis in axes]
        return [layout for layout in layouts if layout.fits(row_shape, examples)]

    def fits(self, shape: torch.Size, examples: int) -> bool:
        size = shape[self.axis]
        return size == examples if self.part == "whole" else size > 0 and size % examples == 0

    def arrange(self, tensor: Tensor, row_dims: int, examples: int) -> Tensor:
        """→ (examples, rows of each, *the dimensions after the first `row_dims`)."""
        if row_dims == 1 and self.part == "whole":
            return tensor.unsqueeze(1)
        features = tensor.shape[row_dims:]
        if self.part == "inner":
            tensor = tensor.unflatten(self.axis, (-1, examples)).movedim(self.axis + 1, 0)
        else:
            tensor = tensor.unflatten(self.axis, (examples, -1)).movedim(self.axis, 0)
        return tensor.reshape(examples, -1, *features)


@dataclass(frozen=True)
class BatchLayout:
    """The example axis of each tensor in a batch; None for a tensor that all examples share."""

    axes: tuple[int | None, ...]

    @staticmethod
    def candidates(batch: Any) -> list["BatchLayout"]:
        """The readings of a batch that are worth testing, batch-first before sequence-first."""
        shapes = [tensor.shape[:2] for tensor in tensors_in(batch)]
        layouts = dict.fromkeys(
            BatchLayout(tuple(_axis_of_size(other, shape[axis], axis) for other in shapes))
            for axis in (0, 1)
            for shape in shapes
            if axis < len(shape)
        )
        if not layouts:
            raise InputError("the batch holds no tensor, so it cannot be split into examples")
        fewest = min(layout.axes.count(None) for layout in layouts)
        return [each for each in layouts if each.axes.count(None) == fewest or 1 not in each.axes]

    def count(self, batch: Any) -> int:
        pairs = zip(tensors_in(batch), self.axes, strict=True)
        return next(tensor.shape[axis] for tensor, axis in pairs if axis is not None)

    def take(self, batch: Any, index: slice | Tensor) -> Any:
        axes = iter(self.axes)

        def pick(tensor: Tensor) -> Tensor:
            axis = next(axes)
            if axis is None:
                return tensor
            where = index if isinstance(index, slice) else index.to(tensor.device)
            # A copy, since the loss may change its batch in place or call `view` on it.
            picked = tensor.detach()[(slice(None),) * axis + (where,)].clone()
            return picked.requires_grad_(tensor.requires_grad)

        return map_tensors(pick, batch)


def _axis_of_size(shape: torch.Size, size: int, preferred: int) -> int | None:
    order = (preferred, 1 - preferred)
    return next((axis for axis in order if axis < len(shape) and shape[axis] == size), None)
