"""Gradient noise in anyone's LightningModule."""

import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
)
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor

from noisebatch.errors import InputError
from noisebatch.integrations.lightning.internals import window_is_over
from noisebatch.integrations.loaders import batch_size_of, population_of
from noisebatch.integrations.loop.hooks import LoopHooks
from noisebatch.integrations.parallel import ddp_wrappers
from noisebatch.integrations.watcher import Watcher, Watching
from noisebatch.tensors.device import Scale, loss_scale
from noisebatch.tensors.nested import tensors_in


class NoiseMonitor(Watching, Callback):
    """Logs `grad_norm`, `grad_variance`, `snr` and `noise_scale`, and leaves training as it was.

    Each reading covers one optimizer step, accumulated batches and DDP ranks included.
    `recommendation` holds a batch size, a range and a learning rate, and is logged at the end.

    Args:
        micro_batch: examples in a micro-batch; 1 gives per-example statistics. A micro-batch never
            spans two loader batches.
        every: measure one step in this many. Left out, the first ten are measured, and then as
            many as cost 2% of the time.
        engine: `auto` reads the ordinary backward pass, and estimates what it cannot read there;
            `one_pass` refuses that; `loop` runs `training_step` again on each micro-batch.
        per_layer: also log each layer's figures, as `snr/<layer>` and so on.
        smoothing: estimate `noise_scale` by moving averages that keep this part of their old
            value. Left out, a Kalman filter estimates it.
        weights: a batch → each example's weight in the loss, to weight the variance alike.
        batch_axis: the batch's example axis. Left out, it is found in the graph.
    """

    def __init__(self, micro_batch: int = 16, **options: Any) -> None:
        self._watch_with(Watcher(micro_batch, **options))

    def _watch_with(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self._scaler: torch.amp.GradScaler | None = None
        self._scale: Scale = 1.0
        self._served: list[Any] = [None, None]  # the optimizer and the loader
        self._manual: LoopHooks | None = None
        self._unlogged: dict[str, float] = {}
        self._is_in_window = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        name, strategy = type(self).__name__, trainer.strategy
        self._scaler = getattr(trainer.precision_plugin, "scaler", None)
        takes = inspect.signature(pl_module.training_step).parameters
        if pl_module.automatic_optimization and "dataloader_iter" in takes:
            raise InputError(f"{name} must see the batch: let training_step take `batch`")
        served = _is_a(strategy, SingleDeviceStrategy, DDPStrategy, ModelParallelStrategy)
        if not served or _is_a(strategy, DeepSpeedStrategy):
            raise InputError(f"{name} needs one device, DDP, or FSDP2 under ModelParallelStrategy")
        if sum(isinstance(other, NoiseMonitor) for other in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise InputError("use one of NoiseMonitor and AdaptiveBatch; both log the same figures")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if pl_module.automatic_optimization:
            self._serve(trainer, pl_module)
            return
        population, report = population_of(trainer.train_dataloader), partial(self._report, trainer)
        self._manual = LoopHooks(self.watcher, pl_module, trainer.optimizers[0], population, report)
        self._manual.look_inside()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._detach()
        if self.recommendation is not None:
            rank_zero_info(f"noisebatch recommends {self.recommendation}.")
        elif self.reading is not None and self.reading.batch_size == 1:
            rank_zero_warn("noisebatch needs steps of two examples or more; accumulate gradients")

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._manual is not None:
            return
        if batch_idx == 0 and _is_list_of_examples(batch, batch_size_of(trainer.train_dataloader)):
            raise InputError(
                f"{type(self).__name__} cannot split a batch that is a list of examples; stack or "
                "pad them into tensors in the loader's collate_fn"
            )
        self._serve(trainer, pl_module)
        self.watcher.expect(trainer.accumulate_grad_batches)
        self._scale, self._is_in_window = loss_scale(self._scaler, pl_module.device), True
        self._before_pass(trainer, batch, batch_idx)
        self.watcher.begin_pass(batch, partial(self._rerun, trainer, pl_module, batch_idx))

    def on_before_backward(self, trainer: Trainer, _: LightningModule, loss: Tensor) -> None:
        if self._is_in_window:  # some optimizers evaluate the loss several times
            self.watcher.begin_backward(loss, self._scale, 1 / trainer.accumulate_grad_batches)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_in_window:
            self.watcher.end_backward(window_is_over(trainer))
            self._end_window_if_over(trainer)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        self._end_window_if_over(trainer)  # the last `training_step` returned None

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._rest()
        self._end_window_if_over(trainer)
        if window_is_over(trainer):
            self._log(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._rest()

    def on_exception(self, _: Trainer, module: LightningModule, exception: BaseException) -> None:
        self._detach()

    def _serve(self, trainer: Trainer, pl_module: LightningModule) -> bool:
        """Returns whether the optimizer or the loader is new."""
        optimizer, loader = trainer.optimizers[0], trainer.train_dataloader
        if self._served[0] is optimizer and self._served[1] is loader:
            return False
        wrappers = ddp_wrappers(pl_module if (model := trainer.strategy.model) is None else model)
        self.watcher.attach(pl_module, optimizer, wrappers, population_of(loader))
        self._served = [optimizer, loader]
        return True

    def _before_pass(self, trainer: Trainer, batch: Any, batch_idx: int) -> None:
        """A monitor has nothing to decide."""

    def _rest(self) -> None:
        """`training_step` may have returned None, or not have run."""
        if self._manual is not None:
            self._manual.rest()
        self.watcher.drop_pass()

    def _detach(self) -> None:
        if self._manual is not None:
            self._manual.close()
        self.watcher.detach()
        self._served, self._manual, self._is_in_window = [None, None], None, False

    def _end_window_if_over(self, trainer: Trainer) -> None:
        """Read the step, before anything has touched `.grad`."""
        if self._is_in_window and window_is_over(trainer):
            self._is_in_window = False
            self._report(trainer, self.watcher.end_window())

    def _report(self, trainer: Trainer, figures: dict[str, float]) -> None:
        if figures:
            self._unlogged |= figures
            values = torch.tensor(list(figures.values())).unbind()
            trainer.callback_metrics.update(zip(figures, values, strict=True))

    def _log(self, trainer: Trainer) -> None:
        """Hand the figures to the loggers. `self.log` would cost more than measuring does."""
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if self._unlogged and interval and trainer.global_step % interval == 0:
            for logger in trainer.loggers:
                logger.log_metrics(dict(self._unlogged), step=trainer.global_step - 1)
            self._unlogged = {}

    def _rerun(
        self, trainer: Trainer, pl_module: LightningModule, batch_idx: int, batch: Any
    ) -> Iterator[Tensor]:
        """The loss again, for the loop engine. Its sandbox also undoes the muting."""
        for module in pl_module.modules():
            if _is_a(module, LightningModule):
                vars(module)["log"] = _do_nothing
        takes = inspect.getfullargspec(inspect.unwrap(pl_module.training_step))
        arguments = (batch, batch_idx) if takes.varargs or len(takes.args) > 2 else (batch,)
        with trainer.precision_plugin.train_step_context():
            output = pl_module.training_step(*arguments)
        loss = output["loss"] if isinstance(output, Mapping) else output
        if loss is not None:
            yield loss * self._scale


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


def _is_a(value: object, *kinds: type) -> bool:
    """By name, since `pytorch_lightning` has its own copy of each class."""
    return not {kind.__name__ for kind in kinds}.isdisjoint(k.__name__ for k in type(value).mro())


def _is_list_of_examples(batch: Any, size: int | None) -> bool:
    """Whether a list has the loader's batch size, and the tensors do not."""
    fields = list(batch.values()) if isinstance(batch, Mapping) else batch
    parts = [batch, *fields] if isinstance(fields, list | tuple) else []
    lists = [part for part in parts if isinstance(part, list | tuple) and len(part) == size]
    tensors = tensors_in(lists)
    return len(tensors) > 2 and not any(size in tensor.shape[:2] for tensor in tensors)
