"""Gradient noise in a plain PyTorch loop."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from noisebatch.errors import InputError
from noisebatch.noise.meter import NoiseMeter
from noisebatch.noise.reading import Reading
from noisebatch.objective import LossFunction
from noisebatch.tensors.sandbox import backward

# What was learnt about each model: its example axes, and its BatchNorm calibration.
_METERS: WeakKeyDictionary[nn.Module, dict[tuple[Any, ...], NoiseMeter]] = WeakKeyDictionary()


def measure_noise(
    model: nn.Module,
    loss_fn: LossFunction,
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

    The batch's gradient is added to `.grad`. The reading is of this batch alone.

    >>> model, x, y = nn.Linear(3, 1), torch.randn(64, 3), torch.randn(64, 1)
    >>> reading = measure_noise(model, nn.MSELoss(), x, y, micro_batch=16)
    >>> reading.micro_batches
    4

    Args:
        loss_fn: returns the mean loss.
        inputs, targets: tensors, or tuples, lists, dicts or dataclasses of them.
        micro_batch, engine, per_layer: see `NoiseMonitor`.
        weights: each example's weight in the loss. Those of cross-entropy are found without it.
        batch_axis: the batch's example axis. Left out, it is found by test.
        dataset_size: give it if batches are drawn without replacement, to correct `signal`.
        scaler: backpropagate `scaler.scale(loss)`. The reading is unscaled.
    """
    meters, key = _METERS.setdefault(model, {}), (micro_batch, engine, per_layer, batch_axis)
    if key not in meters:
        meters[key] = NoiseMeter(micro_batch, engine, per_layer)
    meter = meters[key]
    distributed = isinstance(model, DistributedDataParallel)
    local = model.module if isinstance(model, DistributedDataParallel) else model
    parameters = [parameter for parameter in local.parameters() if parameter.requires_grad]
    scale: Tensor | float = 1.0
    if scaler is not None and parameters:
        scale = scaler.scale(torch.ones((), device=parameters[0].device))

    def loss_of(module: nn.Module, batch: tuple[Any, Any]) -> Tensor:
        loss = loss_fn(module(batch[0]), batch[1])
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise InputError("loss_fn must return one number that has a gradient: the mean loss")
        return loss

    def losses(batch: tuple[Any, Any]) -> Iterator[Tensor]:
        yield loss_of(local, batch) * scale

    earlier = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = None
        meter.start(
            local,
            (inputs, targets),
            losses,
            alone=not distributed,
            example_weights=weights,
            batch_axis=batch_axis,
            scale=scale,
        )
        loss = loss_of(model, (inputs, targets))
        meter.see_loss(loss)
        backward(loss if scaler is None else loss * scale)
        meter.finish()
        if distributed and model.require_backward_grad_sync:
            meter.pool(1 / torch.distributed.get_world_size())
        reading = meter.read(scale, dataset_size)
        assert reading is not None
        return replace(reading, loss=loss.item())
    finally:
        meter.reset()
        for parameter, gradient in zip(parameters, earlier, strict=True):
            if gradient is not None:
                parameter.grad = (
                    gradient if parameter.grad is None else gradient.add_(parameter.grad)
                )
