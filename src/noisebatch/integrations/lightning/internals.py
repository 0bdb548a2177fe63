"""Every private name of Lightning that the callbacks use.

No callback can skip an optimizer step or change a batch, so `SteeredLoop` does it from inside.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer

from noisebatch.integrations.adapting.adapter import Adapter

_NEVER = object()


def window_is_over(trainer: Trainer) -> bool:
    """Whether this batch is the last that Lightning accumulates before a step."""
    return not trainer.fit_loop._should_accumulate()


def must_step(trainer: Trainer) -> bool:
    """As a window begins: whether it is the last before a validation, or before an end."""
    passes, progress = trainer.accumulate_grad_batches, trainer.fit_loop.epoch_loop.batch_progress
    is_last = progress.current.ready - 1 + passes >= trainer.num_training_batches
    is_last = is_last or trainer.is_last_batch or trainer.global_step + 1 == trainer.max_steps
    return is_last or trainer.should_stop or _batches_to_validation(trainer, passes - 1) < passes


class SteeredLoop:
    """Stands in for two methods of the epoch's loop, and for its source of batches.

    Attributes:
        joined: how many of the loader's batches the latest one stands for.
    """

    def __init__(
        self, trainer: Trainer, adapter: Adapter, report: Callable[[dict[str, float]], None]
    ) -> None:
        self._trainer, self._adapter, self._report = trainer, adapter, report
        self._loop: Any = trainer.fit_loop.epoch_loop
        self._optimization = self._loop.automatic_optimization
        self._advance: Any = self._loop.advance
        self._step = self._optimization._optimizer_step
        self._pending, self.joined = deque[Any](), 1
        vars(self._loop)["advance"] = self._advance_or_release
        vars(self._optimization)["_optimizer_step"] = self._step_unless_held

    def close(self) -> None:
        del vars(self._loop)["advance"], vars(self._optimization)["_optimizer_step"]

    @property
    def done(self) -> bool:
        return self._fetcher.done and not self._pending

    def __next__(self) -> tuple[Any, int, int]:
        more = iter(lambda: next(self._fetcher)[0], _NEVER)
        batch, self.joined = self._adapter.take(self._pending, more, _room(self._trainer))
        for _ in range(self.joined - 1):  # all but the last count as trained already
            self._loop.batch_progress.increment_by(1)
            self._optimization.optim_progress.optimizer.step.increment_by(1)
            self._loop.update_lr_schedulers("step", update_plateau_schedulers=False)
            vars(self._loop)["_batches_that_stepped"] += 1
        return batch, 0, 0

    def _advance_or_release(self, fetcher: Any) -> None:
        self._fetcher, trainer = fetcher, self._trainer
        try:
            self._advance(self)
        except StopIteration:  # the epoch has ended early
            self._pending.clear()
            self._release()
            raise
        if self._adapter.has_held and window_is_over(trainer):
            is_over = trainer.is_last_batch or trainer.should_stop
            if is_over or self._loop._should_check_val_fx(fetcher):
                self._release()

    def _step_unless_held(self, batch_idx: int, closure: Callable[[], Any]) -> None:
        if self._adapter.holds:
            with self._adapter.around_forward():
                closure()
            self._adapter.put_aside()  # before any checkpoint
            self._optimization.optim_progress.optimizer.step.increment_by(1)
        else:
            self._step(batch_idx, closure)

    def _release(self) -> None:
        """Step on what is held, with the module's hooks and clipping, and with no batch."""
        if self._adapter.has_held:
            self._report(self._adapter.release())
            optimizer = self._trainer.optimizers[0]
            self._trainer.strategy.optimizer_step(optimizer, lambda: torch.zeros(()))


def _room(trainer: Trainer) -> float:
    """The batches up to the next one after which Lightning has something to do."""
    loop = trainer.fit_loop.epoch_loop
    if not (done := loop.batch_progress.current.ready):  # a new epoch may bring another loader
        return 1
    rooms = [trainer.num_training_batches - done, _batches_to_validation(trainer, 1) + 1]
    if trainer.max_steps > 0:
        rooms.append(trainer.max_steps - trainer.global_step)
    if trainer.loggers and (interval := trainer.log_every_n_steps):  # type: ignore[attr-defined]
        rooms.append(interval - loop._batches_that_stepped % interval)
    for saver in trainer.checkpoint_callbacks:
        if interval := getattr(saver, "_every_n_train_steps", 0):
            rooms.append(interval - trainer.global_step % interval)
    for config in trainer.lr_scheduler_configs:
        if config.reduce_on_plateau and config.interval == "step":
            rooms.append(config.frequency - done % config.frequency)
    return max(min(rooms), 1)


def _batches_to_validation(trainer: Trainer, ahead: int) -> float:
    """Those between the batch so far `ahead` of the latest and the next validation by count."""
    interval = trainer.val_check_batch
    if not trainer.enable_validation or not interval or math.isinf(interval):
        return math.inf
    progress = trainer.fit_loop.epoch_loop.batch_progress
    counted = progress.total if trainer.check_val_every_n_epoch is None else progress.current
    return -(counted.ready + ahead) % interval
