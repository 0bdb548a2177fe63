"""Gradient noise in anyone's LightningModule."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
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
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from noisebatch.control import Controller, Decider, FixedController, Job
from noisebatch.control.coupling import takes_normalized_steps
from noisebatch.control.recommendation import Recommendation
from noisebatch.errors import InputError
from noisebatch.formats.migrations import FORMAT, current_noise_state
from noisebatch.integrations.pace import Pace
from noisebatch.noise.meter import NoiseMeter
from noisebatch.noise.reading import Reading
from noisebatch.tensors.device import Scale, loss_scale, now
from noisebatch.tensors.nested import tensors_in
from noisebatch.tensors.ranks import Ranks


def do_nothing(*_: Any, **__: Any) -> None:
    pass


class NoiseMonitor(Callback):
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

    _controller: Controller | None = None

    def __init__(
        self,
        micro_batch: int = 16,
        *,
        every: int | None = None,
        engine: str = "auto",
        per_layer: bool = False,
        smoothing: float | None = None,
        weights: Callable[[Any], Tensor] | None = None,
        batch_axis: int | None = None,
    ) -> None:
        controller = self._controller or FixedController(smoothing=smoothing)
        self.meter = NoiseMeter(micro_batch, engine, per_layer, controller.halves_small_batches)
        self.decider = Decider(controller, every)
        self._pace = Pace() if every is None and self._controller is None else None
        self.reading: Reading | None = None
        self.weights, self.batch_axis = weights, batch_axis
        self._scaler: torch.amp.GradScaler | None = None
        self._scale: Scale = 1.0
        self._pass = ExitStack()
        self._begin_backward: Callable[..., None] = do_nothing
        self._unlogged: dict[str, float] = {}
        self._is_read = False  # the step in progress

    @property
    def noise_scale(self) -> float:
        """The estimate that was logged last."""
        return self.decider.noise_scale

    @property
    def recommendation(self) -> Recommendation | None:
        return self.decider.recommendation

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        name, strategy = type(self).__name__, trainer.strategy
        self._scaler = getattr(trainer.precision_plugin, "scaler", None)
        if not pl_module.automatic_optimization:
            raise InputError(
                f"{name} needs automatic optimization; with manual optimization, call "
                "noisebatch.measure_noise in place of the backward pass"
            )
        if "dataloader_iter" in inspect.signature(pl_module.training_step).parameters:
            raise InputError(f"{name} must see the batch: let training_step take `batch`")
        served = isinstance(strategy, SingleDeviceStrategy | DDPStrategy | ModelParallelStrategy)
        if not served or isinstance(strategy, DeepSpeedStrategy):
            raise InputError(f"{name} needs one device, DDP, or FSDP2 under ModelParallelStrategy")
        if sum(isinstance(other, NoiseMonitor) for other in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise InputError("use one of NoiseMonitor and AdaptiveBatch; both log the same figures")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.decider.steps:
            self.meter.meet(pl_module, _optimized(trainer))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.recommendation is not None:
            rank_zero_info(f"noisebatch recommends {self.recommendation}.")
        elif self.reading is not None and self.reading.batch_size == 1:
            rank_zero_warn("noisebatch needs steps of two examples or more; accumulate gradients")

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._end_pass()
        if batch_idx == 0 and _is_list_of_examples(batch, loader_batch_size(trainer)):
            raise InputError(
                f"{type(self).__name__} cannot split a batch that is a list of examples; stack or "
                "pad them into tensors in the loader's collate_fn"
            )
        if self._pace is not None:
            self._pace.resume(now(pl_module.device))
        self.decider.serve(self._job(trainer))
        self._scale, self._is_read = loss_scale(self._scaler, pl_module.device), False
        if not (self._pace or self.decider).measuring:
            return
        watching = self.meter.watch(
            pl_module,
            batch,
            partial(self._rerun, trainer, pl_module, batch_idx),
            among=_optimized(trainer),
            alone=self._batches_in_step(trainer) == 1,
            example_weights=self.weights and self.weights(batch),
            batch_axis=self.batch_axis,
            scale=self._scale,
        )
        self._begin_backward = self._pass.enter_context(watching)

    def on_before_backward(self, trainer: Trainer, _: LightningModule, loss: Tensor) -> None:
        self._begin_backward(loss, 1 / trainer.accumulate_grad_batches)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_pass()
        if _window_is_over(trainer):
            self._on_window_backpropagated(trainer)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        self._end_pass()
        if not self._is_read:  # the last `training_step` returned None
            self._on_window_backpropagated(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._end_pass()  # training_step may have returned None
        if _window_is_over(trainer):
            self._on_window_end()
            self._log(trainer)
            if self._pace is not None:
                self._pace.end_step(now(pl_module.device), _ranks(trainer).largest)
        elif self._pace is not None:
            self._pace.pause(now(pl_module.device))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_pass()

    def on_exception(self, _: Trainer, module: LightningModule, exception: BaseException) -> None:
        self._pass.__exit__(type(exception), exception, exception.__traceback__)
        self._end_pass()
        self.meter.discard()

    def state_dict(self) -> dict[str, Any]:
        parts = {"decider": self.decider.state_dict(), "meter": self.meter.state_dict()}
        return {"format": FORMAT, **parts}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = current_noise_state(state_dict)
        self.decider.load_state_dict(state["decider"])
        self.meter.load_state_dict(state["meter"])

    def _job(self, trainer: Trainer) -> Job:
        optimizer = trainer.optimizers[0]
        rate = float(optimizer.param_groups[0].get("lr") or 0)
        return Job(rate, None, _population(trainer), takes_normalized_steps(optimizer.defaults))

    def _batches_in_step(self, trainer: Trainer) -> int:
        return trainer.accumulate_grad_batches * trainer.world_size

    def _end_pass(self) -> None:
        self._begin_backward = do_nothing
        self._pass.close()

    def _on_window_backpropagated(self, trainer: Trainer) -> None:
        """Read the step: Lightning's accumulation is complete, and nothing has touched `.grad`."""
        if not self._is_read:  # some optimizers evaluate the loss several times
            self._end_step(trainer, self._scale, summed=True)

    def _on_window_end(self) -> None:
        self.meter.discard()

    def _end_step(
        self, trainer: Trainer, scale: Scale, summed: bool, examples: int | None = None
    ) -> None:
        ranks, self._is_read = _ranks(trainer), True
        reading = self.meter.read(scale, self.decider.job.population, ranks, summed, examples)
        figures = self.decider.update(reading, ranks.largest)
        self.reading = reading or self.reading
        if reading is not None and math.isfinite(reading.grad_norm):  # no overflow
            self._report(trainer, {k: v for k, v in figures.items() if not math.isnan(v)})

    def _report(self, trainer: Trainer, figures: dict[str, float]) -> None:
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
            if isinstance(module, LightningModule):
                vars(module)["log"] = do_nothing
        takes = inspect.getfullargspec(inspect.unwrap(pl_module.training_step))
        arguments = (batch, batch_idx) if takes.varargs or len(takes.args) > 2 else (batch,)
        with trainer.precision_plugin.train_step_context():
            output = pl_module.training_step(*arguments)
        loss = output["loss"] if isinstance(output, Mapping) else output
        if loss is not None:
            yield loss * self._scale


def _optimized(trainer: Trainer) -> list[Tensor]:
    return [p for group in trainer.optimizers[0].param_groups for p in group["params"]]


def _ranks(trainer: Trainer) -> Ranks:
    return Ranks(trainer.global_rank, trainer.world_size)


def _window_is_over(trainer: Trainer) -> bool:
    """Whether this batch is the last that Lightning accumulates before a step."""
    return not trainer.fit_loop._should_accumulate()


def loader_batch_size(trainer: Trainer) -> int | None:
    return getattr(trainer.train_dataloader, "batch_size", None)


def _is_list_of_examples(batch: Any, size: int | None) -> bool:
    """Whether a list has the loader's batch size, and the tensors do not."""
    fields = list(batch.values()) if isinstance(batch, Mapping) else batch
    parts = [batch, *fields] if isinstance(fields, list | tuple) else []
    lists = [part for part in parts if isinstance(part, list | tuple) and len(part) == size]
    tensors = tensors_in(lists)
    return len(tensors) > 2 and not any(size in tensor.shape[:2] for tensor in tensors)


def _population(trainer: Trainer) -> int | None:
    """The data set's size, if the loader is known to draw from it without replacement."""
    loader = trainer.train_dataloader
    if not isinstance(loader, DataLoader):
        return None
    sampler: Any = getattr(loader.batch_sampler, "sampler", None)
    if type(sampler) not in (RandomSampler, SequentialSampler, DistributedSampler):
        return None
    return None if getattr(sampler, "replacement", False) else len(loader.dataset)  # type: ignore[arg-type]
