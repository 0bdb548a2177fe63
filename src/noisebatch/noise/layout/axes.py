"""Where the examples lie: in a batch, and in an operation's tensors."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from noisebatch.errors import InputError
from noisebatch.tensors.nested import map_tensors, tensors_in
from noisebatch.tensors.partition import Partition
from noisebatch.tensors.transfer import upload


@dataclass(frozen=True, eq=False)
class Selection:
    """Rows that were picked out of a tensor by an index or a mask, as experts pick their tokens.

    Attributes:
        source: the dimensions that were indexed.
        earlier: the selection that may have made the source's own rows.
    """

    source: torch.Size
    index: Tensor
    rows: int
    earlier: Selection | None
    owners: dict[RowLayout, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Regular:
    """The axis that holds the examples: alone, or flattened as (B, T) or as (T, B)."""

    axis: int
    part: Literal["whole", "outer", "inner"]

    def fits(self, shape: torch.Size, examples: int, _: Selection | None = None) -> bool:
        size = shape[self.axis] if self.axis < len(shape) else 0
        return size == examples if self.part == "whole" else size > 0 and size % examples == 0

    def owners(self, shape: torch.Size, examples: int, _: Selection | None = None) -> Tensor:
        """The example of each index along the axis."""
        indices = torch.arange(size := shape[self.axis], device="cpu")
        return indices % examples if self.part == "inner" else indices // (size // examples)

    def arrange(self, tensor: Tensor, row_dims: int, examples: int) -> Tensor:
        """→ (examples, rows of each, *the dimensions after the first `row_dims`)."""
        features = tensor.shape[row_dims:]
        if self.part == "inner":
            tensor = tensor.unflatten(self.axis, (-1, examples)).movedim(self.axis + 1, 0)
        elif self.axis:
            tensor = tensor.unflatten(self.axis, (examples, -1)).movedim(self.axis, 0)
        return tensor.reshape(examples, -1, *features)


@dataclass(frozen=True)
class Selected:
    """The axis holds the latest selection, whose source had this layout."""

    axis: int
    source: RowLayout

    def fits(self, shape: torch.Size, examples: int, selection: Selection | None) -> bool:
        if selection is None or shape[self.axis : self.axis + 1] != (selection.rows,):
            return False
        return self.source.fits(selection.source, examples, selection.earlier)

    def owners(self, shape: torch.Size, examples: int, selection: Selection | None) -> Tensor:
        assert selection is not None
        if self.source not in selection.owners:
            source, index = selection.source, selection.index
            along = upload(self.source.owners(source, examples, selection.earlier), index.device)
            selection.owners[self.source] = spread(along, self.source.axis, source)[index]
        return selection.owners[self.source]


RowLayout = Regular | Selected


def spread(along: Tensor, axis: int, shape: torch.Size) -> Tensor:
    """One value for each index of an axis, broadcast over the other axes."""
    return along.view(-1, *[1] * (len(shape) - axis - 1)).expand(shape)


def row_layouts(
    shape: torch.Size, examples: int, selection: Selection | None = None
) -> list[RowLayout]:
    """The layouts that rows of this shape could have, the plainest first."""
    axes = range(len(shape))
    sources = row_layouts(selection.source, examples, selection.earlier) if selection else []
    layouts: list[RowLayout] = [Regular(axis, "whole") for axis in axes]
    layouts += [Selected(axis, source) for axis in axes for source in sources]
    for part in ("outer", "inner"):
        layouts += [Regular(axis, part) for axis in axes if shape[axis] != examples]
    return [layout for layout in layouts if layout.fits(shape, examples, selection)]


class Bins:
    """Rows that belong to micro-batches in any order, sorted into them and padded with zeros."""

    def __init__(self, owners: Tensor, micro_batches: Partition) -> None:
        self._count = len(micro_batches)
        bins, order = (owners // micro_batches.size).sort(stable=True)
        ends = torch.searchsorted(bins, torch.arange(self._count + 1, device=bins.device))
        self._width = int(ends.diff().max())
        places = ends[:-1, None] + torch.arange(self._width, device=bins.device)
        (self._padding,) = (places >= ends[1:, None]).flatten().nonzero(as_tuple=True)
        self._sources = order[places.flatten().clamp_(max=len(order) - 1)]

    def arrange(self, tensor: Tensor, row_dims: int) -> Tensor:
        """→ (micro-batches, rows of each, *the dimensions after the first `row_dims`)."""
        padded = tensor.index_select(0, self._sources).index_fill_(0, self._padding, 0)
        rows = self._width * tensor.shape[1:row_dims].numel()
        return padded.reshape(self._count, rows, *tensor.shape[row_dims:])


@dataclass(frozen=True)
class BatchLayout:
    """The example axis of each tensor in a batch; None for a tensor that all examples share."""

    axes: tuple[int | None, ...]

    @staticmethod
    def candidates(batch: Any, axis: int | None = None) -> list[BatchLayout]:
        """The readings of a batch that are worth testing, the likeliest first."""
        shapes = [tensor.shape[:2] for tensor in tensors_in(batch)]
        if not any(shapes):
            raise InputError("the batch holds no tensor, so it cannot be split into examples")
        if axis is not None:
            dims = [tensor.ndim for tensor in tensors_in(batch)]
            return [BatchLayout(tuple(min(axis, each - 1) if each else None for each in dims))]
        layouts = dict.fromkeys(
            BatchLayout(tuple(_axis_of_size(other, shape[axis], axis) for other in shapes))
            for axis in (0, 1)
            for shape in shapes
            if axis < len(shape)
        )
        fewest = min(layout.axes.count(None) for layout in layouts)
        likely = [each for each in layouts if each.axes.count(None) == fewest or 1 not in each.axes]
        return sorted(likely, key=lambda each: (1 in each.axes, each.axes.count(None)))

    def count(self, batch: Any) -> int:
        pairs = zip(tensors_in(batch), self.axes, strict=True)
        return next(tensor.shape[axis] for tensor, axis in pairs if axis is not None)

    def take(self, batch: Any, index: slice | Tensor) -> Any:
        axes = iter(self.axes)

        def pick(tensor: Tensor) -> Tensor:
            axis, picked = next(axes), tensor.detach()
            if axis is not None:
                where = index if isinstance(index, slice) else index.to(tensor.device)
                picked = picked[(slice(None),) * axis + (where,)]
            # A copy, since the loss may change its batch in place or call `view` on it.
            return picked.clone().requires_grad_(tensor.requires_grad)

        return map_tensors(pick, batch)


def _axis_of_size(shape: torch.Size, size: int, preferred: int) -> int | None:
    order = (preferred, 1 - preferred)
    return next((axis for axis in order if axis < len(shape) and shape[axis] == size), None)
