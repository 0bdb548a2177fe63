"""Gradient noise in a plain PyTorch loop."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from noisebatch.errors import InputError
from noisebatch.integrations.parallel import ddp_wrappers, ranks_of
from noisebatch.noise.meter import NoiseMeter
from noisebatch.noise.reading import Reading
from noisebatch.tensors.device import loss_scale
from noisebatch.tensors.sandbox import backward, gradients_set_aside

# What was learnt about each model: where its examples lie, and its calibration.
_METERS: WeakKeyDictionary[nn.Module, dict[tuple[Any, ...], NoiseMeter]] = WeakKeyDictionary()


def measure_noise(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Tensor],
    inputs: Any,
    targets: Any,
    micro_batch: int = 16,
    *,
    engine: str = "auto",
    per_layer: bool = False,
    weights: Tensor | None = None,
    batch_axis: int | None = None,
    dataset_size: int | None = None,
    scaler: torch.amp.GradScaler | None = None,
) -> Reading:
    """Do what `loss_fn(model(inputs), targets).backward()` does, and measure the gradient's noise.

    The batch's gradient is added to `.grad`. The reading is of this batch alone, which under
    DistributedDataParallel is that of all ranks.

    >>> model, x, y = nn.Linear(3, 1), torch.randn(64, 3), torch.randn(64, 1)
    >>> reading = measure_noise(model, nn.MSELoss(), x, y, micro_batch=16)
    >>> reading.micro_batches
    4

    Args:
        loss_fn: returns the mean loss.
        inputs, targets: tensors, or tuples, lists, dicts or dataclasses of them.
        micro_batch, engine, per_layer: see `NoiseMonitor`.
        weights: each example's weight in the loss, to weight the variance alike. No loss needs it.
        batch_axis: the batch's example axis. Left out, it is found by test.
        dataset_size: give it if batches are drawn without replacement, to correct `signal`.
        scaler: backpropagate `scaler.scale(loss)`. The reading is unscaled.
    """
    meters, key = _METERS.setdefault(model, {}), (micro_batch, engine, per_layer, batch_axis)
    if key not in meters:
        meters[key] = NoiseMeter(micro_batch, engine, per_layer)
    meter, wrappers = meters[key], ddp_wrappers(model)
    ranks = ranks_of(model, [each for each in wrappers if each.require_backward_grad_sync])
    local = model.module if isinstance(model, DistributedDataParallel) else model
    parameters = [parameter for parameter in local.parameters() if parameter.requires_grad]
    scale = loss_scale(scaler, parameters[0].device) if parameters else 1.0

    def loss_of(module: nn.Module, batch: tuple[Any, Any]) -> Tensor:
        loss = loss_fn(module(batch[0]), batch[1])
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise InputError("loss_fn must return one number that has a gradient: the mean loss")
        return loss

    def losses(batch: tuple[Any, Any]) -> Iterator[Tensor]:
        with ExitStack() as stack:  # a pass on the side must send nothing to the other ranks
            for wrapper in set(wrappers) - {model}:
                vars(wrapper)["forward"] = wrapper.module
                stack.callback(vars(wrapper).pop, "forward")
            loss = loss_of(local, batch)
        yield loss * scale

    batch = inputs, targets
    watch = partial(meter.watch, example_weights=weights, batch_axis=batch_axis)
    meter.discard()  # an earlier call may have been interrupted
    with gradients_set_aside(parameters, add_new=True):
        with watch(local, batch, losses, among=parameters, alone=ranks.count == 1) as begin:
            loss = loss_of(model, batch) if scaler is None else loss_of(model, batch) * scale
            begin(loss, scale=scale)
            backward(loss)
        reading = meter.read(scale, dataset_size, ranks)
    assert reading is not None
    return reading
