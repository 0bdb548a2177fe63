"""Running a model on the side, leaving no trace in its training."""

import copy
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# A batch in; each of its losses out, to be backpropagated before the next is asked for.
Losses = Callable[[Any], Iterator[Tensor]]

_MODULE_MACHINERY = frozenset(vars(nn.Module()))


def _accelerator() -> Any:
    """The module of the accelerator in use, without starting one."""
    if torch.cuda.is_initialized():
        return torch.cuda
    return torch.mps if torch.backends.mps.is_available() else None


def random_state() -> dict[str, Any]:
    """Every global random stream, in types that `weights_only` loading accepts."""
    name, keys, *rest = np.random.get_state()
    accelerator = _accelerator()
    return {
        "python": random.getstate(),
        "numpy": (name, torch.from_numpy(np.asarray(keys, np.int64)), *rest),
        "torch": torch.get_rng_state(),
        "accelerator": accelerator.get_rng_state() if accelerator else None,
    }


def set_random_state(state: dict[str, Any]) -> None:
    name, keys, *rest = state["numpy"]
    random.setstate(state["python"])
    np.random.set_state((name, keys.numpy().astype(np.uint32), *rest))
    torch.set_rng_state(state["torch"])
    if state["accelerator"] is not None and (accelerator := _accelerator()):
        accelerator.set_rng_state(state["accelerator"])


@contextmanager
def random_streams_restored() -> Iterator[None]:
    state = random_state()
    try:
        yield
    finally:
        set_random_state(state)


def _scratch_copy(value: Any) -> Any:
    if isinstance(value, Tensor) and not value.requires_grad:
        return value.clone()
    return copy.copy(value) if isinstance(value, list | dict | set | deque) else value


@contextmanager
def state_restored(model: nn.Module) -> Iterator[None]:
    """Undo changes to buffers, modes, counters, lists and metrics that the modules hold."""
    saved = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        for live, before in saved:
            live["_buffers"] = {k: _scratch_copy(v) for k, v in before["_buffers"].items()}
            live.update({k: _scratch_copy(before[k]) for k in before.keys() - _MODULE_MACHINERY})
        yield
    finally:
        for live, before in saved:
            live.clear()
            live.update(before)


@contextmanager
def buffers_restored() -> Iterator[None]:
    """Undo changes to the buffers of every module that is called, where the model is not known."""
    saved: dict[nn.Module, Any] = {}

    def lend_copies(module: nn.Module, _: Any) -> None:
        if module._buffers and module not in saved:
            saved[module] = module._buffers
            module._buffers = {name: _scratch_copy(b) for name, b in module._buffers.items()}

    try:
        with nn.modules.module.register_module_forward_pre_hook(lend_copies):
            yield
    finally:
        for module, buffers in saved.items():
            module._buffers = buffers


@contextmanager
def gradients_set_aside(parameters: Sequence[Tensor]) -> Iterator[None]:
    saved = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = None
        yield
    finally:
        for parameter, gradient in zip(parameters, saved, strict=True):
            parameter.grad = gradient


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
    """Backpropagate with autocast off, which would otherwise round the statistics to 16 bits."""
    with torch.autocast(loss.device.type, enabled=False):
        loss.backward()
