"""Gradient noise in any loop, from one line."""

from os import PathLike
from typing import Any, Self

from torch import nn
from torch.optim import Optimizer
lazy from torch.utils.tensorboard import SummaryWriter

from noisebatch.integrations.loop.hooks import LoopHooks
from noisebatch.integrations.parallel import is_first_process
from noisebatch.integrations.watcher import Watcher, Watching


class Monitor(Watching):
    """What `watch` returns. It is also a context manager, which closes it.

    Attributes:
        figures: the latest `grad_norm`, `grad_variance`, `snr` and `noise_scale`, for any logger.
    """

    def __init__(
        self,
        watcher: Watcher,
        model: nn.Module,
        optimizer: Optimizer,
        dataset_size: int | None,
        tensorboard: Any,
    ) -> None:
        self.watcher = watcher
        self.figures: dict[str, float] = {}
        self._hooks = LoopHooks(
            watcher, model, optimizer, dataset_size, self._report, self._before_pass
        )
        self._owns_writer = isinstance(tensorboard, str | PathLike)
        self._writer = tensorboard if is_first_process() else None
        if self._owns_writer and self._writer is not None:
            self._writer = SummaryWriter(tensorboard)

    def close(self) -> None:
        """Take all hooks off the model and the optimizer. The figures stay."""
        self._hooks.close()
        if self._owns_writer and self._writer is not None:
            self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _before_pass(self) -> None:
        """A monitor has nothing to decide."""

    def _report(self, figures: dict[str, float]) -> None:
        self.figures |= figures
        if self._writer is not None and "grad_norm" in figures:
            for name, value in figures.items():
                self._writer.add_scalar(name, value, self.watcher.windows - 1)


def watch(
    model: nn.Module,
    optimizer: Optimizer,
    micro_batch: int = 16,
    *,
    dataset_size: int | None = None,
    tensorboard: str | PathLike[str] | SummaryWriter | None = None,
    **options: Any,
) -> Monitor:
    """Measure the gradient's noise in the loop that follows, and leave its training as it was.

    >>> import torch
    >>> model = nn.Linear(3, 1)
    >>> monitor = watch(model, optimizer := torch.optim.SGD(model.parameters()))
    >>> model(torch.randn(64, 3)).square().mean().backward()
    >>> optimizer.step()
    >>> monitor.reading.micro_batches
    4

    Args:
        dataset_size: give it if batches are drawn without replacement, to correct `signal`.
        tensorboard: a folder or a `SummaryWriter`, for the figures of each measured step.
        options: as for `NoiseMonitor`. `weights` gets the model's arguments, as a tuple.
    """
    return Monitor(Watcher(micro_batch, **options), model, optimizer, dataset_size, tensorboard)
