"""Tensors inside tuples, lists, mappings and dataclasses."""

import copy
from collections import UserList, defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor

_SEQUENCES = (tuple, list, deque, UserList)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of `value`, of the same types, with `function` applied to each tensor."""
    kind: Any = type(value)
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        items = {key: map_tensors(function, item) for key, item in value.items()}
        return kind(value.default_factory, items) if isinstance(value, defaultdict) else kind(items)
    if isinstance(value, _SEQUENCES):
        parts = [map_tensors(function, part) for part in value]
        return kind(*parts) if hasattr(value, "_fields") else kind(parts)
    if is_dataclass(kind):
        value = copy.copy(value)
        for name in (field.name for field in fields(kind) if field.init):
            object.__setattr__(value, name, map_tensors(function, getattr(value, name)))
    return value


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(type(value)):
        value = [getattr(value, field.name) for field in fields(value) if field.init]
    return [t for part in value for t in tensors_in(part)] if isinstance(value, _SEQUENCES) else []
