"""Which tensors of a forward pass are made from parameters and constants alone."""

import weakref
from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

from torch import Tensor

from noisebatch.tensors.private import view_base


class Region(NamedTuple):
    """A view's place in its parameter's memory."""

    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @property
    def end(self) -> int:
        return (
            self.offset
            + 1
            + sum((n - 1) * step for n, step in zip(self.shape, self.stride, strict=True))
        )


class Form(Enum):
    WHOLE = "the parameter itself, or a cast of it"
    COMPUTED = "made from it, and perhaps from others"


class Origin(NamedTuple):
    """What a weight is to a trained parameter. A constant has no origin."""

    parameter: Tensor
    form: Form | Region


class Origins:
    """`known` holds the origin of every weight, and None for every constant, by `id`."""

    def __init__(self, lasting: Mapping[int, Origin | None]) -> None:
        self.known = dict(lasting)
        self._references: dict[int, Any] = {}

    def is_weight(self, value: Any) -> bool:
        return self.known.get(id(value)) is not None

    def note(self, result: Any, source: Tensor | None = None, is_cast: bool = False) -> None:
        """The result is made of known tensors alone, among which `source` is a weight."""
        if isinstance(result, tuple | list):
            for part in result:
                self.note(part, source)
        elif isinstance(result, Tensor):
            key, known = id(result), self.known
            if source is not None and result.requires_grad:
                known[key] = self._origin(result, source, is_cast)
            elif known.setdefault(key) is not None:  # a weight that came back as it was
                return
            self._references[key] = weakref.ref(result, lambda _: known.pop(key, None))

    def forget(self, changed: Any) -> None:
        """Examples have been written into it."""
        if isinstance(changed, Tensor):
            for tensor in (changed, view_base(changed)):
                origin = self.known.get(id(tensor))
                if origin is None or origin.parameter is not tensor:
                    self.known.pop(id(tensor), None)

    def _origin(self, result: Tensor, source: Tensor, is_cast: bool) -> Origin:
        origin = self.known[id(source)]
        assert origin is not None
        parameter = origin.parameter
        if is_cast or result is parameter:
            return origin
        repeats = any(
            n > 1 and not step for n, step in zip(result.shape, result.stride(), strict=True)
        )
        if view_base(result) is not parameter or repeats:
            return Origin(parameter, Form.COMPUTED)
        offset = int(result.storage_offset() - parameter.storage_offset())
        return Origin(parameter, Region(offset, tuple(result.shape), result.stride()))
