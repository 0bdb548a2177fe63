"""How far the gradients of successive steps lie apart. Only sketches of them are kept."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from noisebatch.tensors.device import Scale, unscaled
from noisebatch.tensors.norms import flatten_rows, widen
from noisebatch.tensors.ranks import is_sharded

SKETCH_SIZE = 4096  # numbers for each parameter; distances keep about 2% accuracy
SPAN = 3  # steps


class Distances(NamedTuple):
    """For each parameter, what S would be if the gradients' differences were all noise.

    Attributes:
        near, far: from steps that are one and two apart.
        ceiling: from the gradients themselves, as if there were no signal.
    """

    near: list[float]
    far: list[float]
    ceiling: list[float]


class Succession:
    def __init__(self) -> None:
        self.sketches: list[tuple[Tensor, int]] = []  # and the examples of each step

    def add(self, parameters: Sequence[Tensor], scale: Scale, examples: int) -> Distances | None:
        """Take the step's `.grad`. Returns distances once `SPAN` steps in a row have been taken."""
        parts = [_sketch(parameter) for parameter in parameters]
        device, lengths = parts[0].device, tuple(len(part) for part in parts)
        sketch = unscaled(torch.cat([part.to(device) for part in parts]), scale)
        earlier = [(s.to(sketch), n) for s, n in self.sketches if s.shape == sketch.shape]
        self.sketches = [*earlier[1 - SPAN :], (sketch, examples)]
        if len(self.sketches) < SPAN:
            return None
        (a, b, c), sizes = zip(*self.sketches, strict=True)
        first, middle, last = (1 / size for size in sizes)
        near = ((a - b).square_() + (b - c).square_()) / (first + 2 * middle + last)
        far = (a - c).square_() / (first + last)
        ceiling = (a.square() + 2 * b.square() + c.square()) / (first + 2 * middle + last)
        sums = sketch.new_zeros(3, len(parts))
        sums.index_add_(1, _owners(lengths, device), torch.stack([near, far, ceiling]))
        return Distances(*sums.tolist())

    def clear(self) -> None:
        self.sketches = []


def _sketch(parameter: Tensor) -> Tensor:
    """The gradient's rows, added with random signs. That keeps its inner products, on average."""
    gradient: Any = parameter.grad
    if gradient is None:
        gradient = torch.zeros_like(parameter)
    gradient = gradient.to_local() if is_sharded(gradient) else gradient
    if gradient.is_sparse:
        rows = gradient.coalesce()
        signs = _signs(len(rows), rows.dtype, rows.device)[rows.indices()[0]]
        return widen(signs @ rows.values()).flatten()
    numbers = gradient.view(-1) if gradient.is_contiguous() else flatten_rows(gradient[None])[0]
    if len(numbers) > SKETCH_SIZE:
        rows = numbers.view(-1, _width(len(numbers)))
        numbers = _signs(len(rows), rows.dtype, rows.device) @ rows
    return widen(numbers.detach())


@cache
def _width(size: int) -> int:
    """The largest divisor up to `SKETCH_SIZE`, or the size itself if that is too small to serve."""
    width = next(each for each in range(SKETCH_SIZE, 0, -1) if size % each == 0)
    return width if width >= math.isqrt(SKETCH_SIZE) else size


@cache
def _signs(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (2 * torch.randint(2, (count,), generator=generator, device="cpu") - 1).to(device, dtype)


@cache
def _owners(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.repeat_interleave(torch.tensor(lengths, device="cpu")).to(device)
