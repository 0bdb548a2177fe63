"""Tensors inside tuples, lists, mappings and dataclasses."""

from collections.abc import Callable
from typing import Any

from lightning_utilities import apply_to_collection
from torch import Tensor


def map_tensors(function: Callable[[Tensor], Any], batch: Any) -> Any:
    return apply_to_collection(batch, Tensor, function, allow_frozen=True)


def tensors_in(batch: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(collect, batch)
    return found
