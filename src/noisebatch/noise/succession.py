"""How far the gradients of successive steps lie apart. Only sketches of them are kept."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from noisebatch.tensors.device import Scale, full_precision, on_host, unscaled
from noisebatch.tensors.norms import flatten_rows, norms_of, widen
from noisebatch.tensors.private import subtract_each
from noisebatch.tensors.ranks import is_sharded
from noisebatch.tensors.transfer import constant

SKETCH_SIZE = 4096  # numbers; distances keep about 2% accuracy
JOINED = 1 << 18  # on an accelerator, gradients up to this size are sketched together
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


class Lengths(NamedTuple):
    """For each of two groups, the norms of three steps' sketches and of their differences.

    They stay on the device until a reading brings them to the host.
    """

    norms: Tensor
    examples: tuple[int, ...]


def distances_from(norms: Sequence[float], examples: Sequence[int]) -> list[Distances]:
    """Each group's, from the numbers of its `Lengths`."""
    squares = [each * each for each in norms]
    early, middle, late = (1 / each for each in examples)
    both = early + 2 * middle + late
    return [
        Distances((ab + bc) / both, ac / (early + late), (a + 2 * b + c) / both)
        for a, b, c, ac, ab, bc in (squares[0::2], squares[1::2])
    ]


class Succession:
    def __init__(self, sketches: Sequence[tuple[Tensor, int, int]] = ()) -> None:
        self.sketches = list(sketches)  # each with its cut and its examples

    def add(
        self, first: Sequence[Tensor], second: Sequence[Tensor], scale: Scale, examples: int
    ) -> Lengths | None:
        """Take two groups of flat gradients. None until there have been three steps."""
        with full_precision((first or second)[0]):
            leading = _sketches(first)
            parts = leading + _sketches(second)
        joined = parts[0] if len(parts) == 1 else torch.cat([p.to(parts[0].device) for p in parts])
        sketch, cut = unscaled(joined, scale), sum(part.numel() for part in leading)
        earlier = [each for each in self.sketches if (len(each[0]), each[1]) == (len(sketch), cut)]
        self.sketches = [*earlier[1 - SPAN :], (sketch, cut, examples)]
        if len(self.sketches) < SPAN:
            return None
        steps = [each[0].to(sketch) for each in self.sketches]
        rows = [*steps, *subtract_each(steps, steps[-1:] + steps[:-1])]
        halves = [half if len(half) else None for row in rows for half in (row[:cut], row[cut:])]
        return Lengths(norms_of(halves, sketch), tuple(each[2] for each in self.sketches))

    def clear(self) -> None:
        self.sketches = []


def miniature_gradient(parameter: Tensor) -> Tensor:
    """A small copy, which can stand for `flat_gradient` if it does so in every step."""
    with full_precision(parameter):
        return _folded(flat_gradient(parameter)).clone()


def _sketches(gradients: Sequence[Tensor]) -> list[Tensor]:
    """New tensors that keep the gradients' inner products, on average. Small ones share one."""
    small, parts = [], []
    for numbers in gradients:
        if numbers.numel() > (SKETCH_SIZE if on_host(numbers) else JOINED):
            parts.append(_folded(numbers))
        else:
            small.append(widen(numbers))
    if not small:
        return parts
    size, device = sum(each.numel() for each in small), small[0].device
    padding = constant(0, small[0]).expand(-size % SKETCH_SIZE if size > SKETCH_SIZE else 0)
    return [*parts, _folded(torch.cat([*(each.to(device) for each in small), padding]))]


def flat_gradient(parameter: Tensor) -> Tensor:
    gradient: Any = parameter.grad
    if gradient is None:
        gradient = torch.zeros_like(parameter)
    gradient = gradient.to_local() if is_sharded(gradient) else gradient
    gradient = torch.view_as_real(gradient.resolve_conj()) if gradient.is_complex() else gradient
    if gradient.is_sparse:
        rows = gradient.coalesce()
        signs = _signs(len(rows), rows.dtype, rows.device)[rows.indices()[0]]
        return torch.flatten(signs @ rows.values())
    numbers = gradient.view(-1) if gradient.is_contiguous() else flatten_rows(gradient[None])[0]
    return cast(Tensor, numbers.detach() if numbers.requires_grad else numbers)


def _folded(numbers: Tensor) -> Tensor:
    """Cut into rows, which are added with random signs."""
    if numbers.numel() <= SKETCH_SIZE:
        return numbers
    rows = numbers.view(-1, _width(numbers.numel()))
    return widen(_signs(len(rows), rows.dtype, rows.device) @ rows)


@cache
def _width(size: int) -> int:
    """The largest divisor up to `SKETCH_SIZE`, or the size itself if that is too small to serve."""
    width = next(each for each in range(SKETCH_SIZE, 0, -1) if size % each == 0)
    return width if width >= math.isqrt(SKETCH_SIZE) else size


@cache
def _signs(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (2 * torch.randint(2, (count,), generator=generator, device="cpu") - 1).to(device, dtype)
