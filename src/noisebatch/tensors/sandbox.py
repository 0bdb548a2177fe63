"""Running a model on the side, leaving no trace in its training."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from noisebatch.tensors.device import full_precision
from noisebatch.tensors.private import own_buffers, replace_buffers
from noisebatch.tensors.random_streams import random_streams_restored

# A batch in; each of its losses out, to be backpropagated before the next is asked for.
Losses = Callable[[Any], Iterator[Tensor]]

_MODULE_MACHINERY = frozenset(vars(nn.Module()))


def _scratch_copy(value: Any) -> Any:
    if isinstance(value, Tensor) and not value.requires_grad:
        return value.clone()
    return copy.copy(value) if isinstance(value, list | dict | set | deque) else value


def _lend_buffers(module: nn.Module, undo: ExitStack) -> None:
    """Give the module copies of its buffers, until `undo` gives it back its own."""
    undo.callback(replace_buffers, module, own := own_buffers(module))
    replace_buffers(module, {name: _scratch_copy(buffer) for name, buffer in own.items()})


@contextmanager
def state_restored(model: nn.Module) -> Iterator[None]:
    """Undo changes to buffers, modes, counters, lists and metrics that the modules hold."""
    with ExitStack() as undo:
        for module in model.modules():
            live = vars(module)
            undo.callback(live.update, dict(live))
            undo.callback(live.clear)
            live.update({k: _scratch_copy(live[k]) for k in live.keys() - _MODULE_MACHINERY})
            _lend_buffers(module, undo)
        yield


@contextmanager
def state_reset(model: nn.Module) -> Iterator[None]:
    """Like `state_restored`, but the modules keep their own tensors, which a graph may hold."""
    with ExitStack() as undo:
        for module in model.modules():
            for table in (vars(module), own_buffers(module)):
                if isinstance(table, dict):  # a scripted module's is not
                    undo.callback(table.update, dict(table))
        for buffer in model.buffers():
            if buffer.is_contiguous():  # an expanded one cannot have been written to
                undo.callback(buffer.data.copy_, buffer.detach().clone())
        yield


@contextmanager
def buffers_restored() -> Iterator[None]:
    """Undo changes to the buffers of every module that is called, where the model is not known."""
    met: set[nn.Module] = set()

    def lend(module: nn.Module, _: Any) -> None:
        if own_buffers(module) and module not in met:
            met.add(module)
            _lend_buffers(module, undo)

    with ExitStack() as undo, nn.modules.module.register_module_forward_pre_hook(lend):
        yield


@contextmanager
def gradients_set_aside(parameters: Sequence[Tensor], add_new: bool = False) -> Iterator[None]:
    """Gradients start empty inside. The earlier ones come back, with the new if `add_new`."""
    saved = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = None
        yield
    finally:
        for parameter, earlier in zip(parameters, saved, strict=True):
            if not add_new or parameter.grad is None:
                parameter.grad = earlier
            elif earlier is not None:
                parameter.grad = earlier.add_(parameter.grad)


def gradient_of(parameter: Tensor) -> Tensor:
    """`.grad` as a dense tensor, which is zero for a parameter that was not used."""
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()


@contextmanager
def weights_swapped(weights: Mapping[Tensor, Tensor]) -> Iterator[None]:
    def install(values: Mapping[Tensor, Tensor]) -> None:
        for parameter, value in values.items():
            parameter.data = value
        torch.clear_autocast_cache()  # type: ignore[attr-defined,unused-ignore]

    saved = {parameter: parameter.data for parameter in weights}
    install(weights)
    try:
        yield
    finally:
        install(saved)


@contextmanager
def sandbox(model: nn.Module) -> Iterator[None]:
    """Gradients start empty inside. They, the model's state and the random streams come back."""
    parameters = list(model.parameters())
    with (
        random_streams_restored(),
        state_restored(model),
        gradients_set_aside(parameters),
        torch.enable_grad(),
    ):
        yield


def backward(loss: Tensor) -> None:
    with full_precision(loss):
        loss.backward()
