"""Where the examples lie: in a batch, in a layer's tensors, and in micro-batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from noisebatch.errors import InputError


@dataclass(frozen=True)
class Groups:
    """`examples` consecutive examples, cut into micro-batches of `size`. The last may be short."""

    examples: int
    size: int

    def __len__(self) -> int:
        return -(-self.examples // self.size)

    def __iter__(self) -> Iterator[slice]:
        for start in range(0, self.examples, self.size):
            yield slice(start, min(start + self.size, self.examples))

    @property
    def sizes(self) -> list[int]:
        return [rows.stop - rows.start for rows in self]

    def stack(self, rows: Tensor) -> Tensor:
        """(examples, rows, ...) → (micro-batches, rows, ...), padded with zeros."""
        if missing := -self.examples % self.size:
            rows = torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])])
        return rows.reshape(len(self), -1, *rows.shape[2:])


@dataclass(frozen=True)
class RowLayout:
    """The axis that holds the examples: alone, or flattened as (B, T) or as (T, B)."""

    axis: int
    part: Literal["whole", "outer", "inner"]

    @staticmethod
    def candidates(row_shape: torch.Size, examples: int) -> list["RowLayout"]:
        layouts = [
            RowLayout(axis, part)
            for part in ("whole", "outer", "inner")
            for axis in range(len(row_shape))
        ]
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


def map_tensors(function: Callable[[Tensor], Any], batch: Any) -> Any:
    """Apply a function to each tensor in nested tuples, lists, mappings and dataclasses."""
    return apply_to_collection(batch, Tensor, function, allow_frozen=True)


def tensors_in(batch: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(collect, batch)
    return found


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
        fewest_shared = min(layout.axes.count(None) for layout in layouts)
        return [
            layout
            for layout in layouts
            if layout.axes.count(None) == fewest_shared or 1 not in layout.axes
        ]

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
