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
    """What S would be if the gradients' differences were all noise.

    Attributes:
        near, far: from steps that are one and two apart.
        ceiling: from the gradients themselves, as if there were no signal.
    """

    near: float
    far: float
    ceiling: float


class Succession:
    def __init__(self, sketches: Sequence[tuple[Tensor, int, int]] = ()) -> None:
        self.sketches = list(sketches)  # each with its cut and its examples

    def add(
        self, first: Sequence[Tensor], second: Sequence[Tensor], scale: Scale, examples: int
    ) -> list[Distances]:
        """Take the `.grad` of two groups of parameters. Gives their distances, in time."""
        parts = [_sketch(parameter) for parameter in (*first, *second)]
        sketch = unscaled(torch.cat([part.to(parts[0].device) for part in parts]), scale)
        cut = sum(part.numel() for part in parts[: len(first)])
        earlier = [each for each in self.sketches if (len(each[0]), each[1]) == (len(sketch), cut)]
        self.sketches = [*earlier[1 - SPAN :], (sketch, cut, examples)]
        if len(self.sketches) < SPAN:
            return []
        steps = torch.stack([each[0].to(sketch) for each in self.sketches])
        rows = torch.cat([steps, steps - steps.roll(1, 0)]).square_()
        sums = torch.stack([rows[:, :cut].sum(1), rows[:, cut:].sum(1)]).tolist()
        early, middle, late = (1 / each[2] for each in self.sketches)
        both = early + 2 * middle + late
        return [
            Distances((ab + bc) / both, ac / (early + late), (a + 2 * b + c) / both)
            for a, b, c, ac, ab, bc in sums
        ]

    def clear(self) -> None:
        self.sketches = []


def _sketch(parameter: Tensor) -> Tensor:
    """The gradient's rows, added with random signs. That keeps its inner products, on average."""
    gradient: Any = parameter.grad
    if gradient is None:
        gradient = torch.zeros_like(parameter)
    gradient = gradient.to_local() if is_sharded(gradient) else gradient
    gradient = torch.view_as_real(gradient.resolve_conj()) if gradient.is_complex() else gradient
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
