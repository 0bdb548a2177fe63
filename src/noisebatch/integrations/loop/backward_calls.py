"""Catches the backward call of a loop that has no hook for it."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.overrides import TorchFunctionMode

from noisebatch.tensors.device import Scale
from noisebatch.tensors.nested import tensors_in

_BACKWARD = (Tensor.backward, torch.autograd.backward)
_PRODUCTS = (Tensor.mul, Tensor.__mul__)


class BackwardCalls(TorchFunctionMode):
    """While it is open, `around(loss, scale, backward)` runs in place of each backward call."""

    def __init__(self, around: Callable[[Tensor, Scale, Callable[[], Any]], None]) -> None:
        self._around, self._entry = around, ExitStack()
        self._scale: Scale = 1.0

    def open(self) -> None:
        self.close()
        self._scale = 1.0
        self._entry.enter_context(self)

    def close(self) -> None:
        self._entry.close()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _BACKWARD:
            return self._around(tensors_in(args)[0], self._scale, partial(func, *args, **kwargs))
        if func in _PRODUCTS and _is_called_by_scaler():
            self._scale = args[1].clone()  # the scaler changes it in place
        return func(*args, **kwargs)


def _is_called_by_scaler() -> bool:
    """Nothing else tells a loss scale from a factor that belongs to the loss."""
    frame: Any = inspect.currentframe()
    return frame.f_back.f_back.f_code is GradScaler.scale.__code__
