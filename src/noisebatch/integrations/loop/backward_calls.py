"""Catches the backward call of a loop that has no hook for it."""

import inspect
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from noisebatch.tensors.device import Scale
from noisebatch.tensors.nested import tensors_in
from noisebatch.tensors.private import Mode

_BACKWARD = (Tensor.backward, torch.autograd.backward)
_PRODUCTS = (Tensor.mul, Tensor.__mul__)

Around = Callable[[Tensor, Scale, Callable[[], Any]], None]


def backward_calls() -> BackwardCalls:
    """This thread's. There is one for all models, since only the latest mode sees the call."""
    return _THREAD.calls


class BackwardCalls(Mode):
    """Each `around(loss, scale, backward)` that was added runs in place of a backward call."""

    def __init__(self) -> None:
        self._arounds: dict[Around, None] = {}
        self._entry = ExitStack()
        self._scale: Scale = 1.0
        self._is_at_work = False

    def add(self, around: Around) -> None:
        self._arounds[around] = None
        if not self._is_at_work:
            self._entry.close()
            self._entry.enter_context(self)

    def remove(self, around: Around) -> None:
        self._arounds.pop(around, None)
        if not self._arounds and not self._is_at_work:
            self._entry.close()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _BACKWARD:
            backward: Callable[[], Any] = partial(func, *args, **kwargs)
            for around in self._arounds:
                backward = partial(around, tensors_in(args)[0], self._scale, backward)
            self._scale, self._is_at_work = 1.0, True  # torch has taken it off the stack
            try:
                return backward()
            finally:
                self._is_at_work = False
        if func in _PRODUCTS and _is_called_by_scaler():
            self._scale = args[1].clone()  # the scaler changes it in place
        return func(*args, **kwargs)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls = BackwardCalls()


_THREAD = _Thread()


def _is_called_by_scaler() -> bool:
    """Nothing else tells a loss scale from a factor that belongs to the loss."""
    frame: Any = inspect.currentframe()
    return frame.f_back.f_back.f_code is GradScaler.scale.__code__
