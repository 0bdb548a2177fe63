"""Checkpoints that continue a run exactly, and stopping between steps when a signal asks."""

import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from noisebatch.control.rate_search import loss_unit
from noisebatch.data.module import ResizableData
from noisebatch.errors import STOP_SIGNALS
from noisebatch.formats.migrations import FORMAT, current_checkpoint
from noisebatch.tensors.random_streams import random_state, set_random_state
from noisebatch.training.callbacks.recorder import Recorder
from noisebatch.training.model.weights import load_tensors, save_tensors

BLOW_UP = 1000  # a loss this many times the first is on its way to NaN, and not worth keeping


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning keys the data's state by its class's name, which must not reach the file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, *_: Any, **__: Any) -> None:
        stored = checkpoint | {"format": FORMAT}
        stored["data"] = stored.pop(ResizableData.__qualname__)
        save_tensors(stored, Path(path))

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        checkpoint = current_checkpoint(load_tensors(Path(path)), path)
        del checkpoint["loops"]  # the run is one endless epoch, and keeps its own counters
        return checkpoint | {ResizableData.__qualname__: checkpoint["data"]}


class Checkpointer(Callback):
    """Saves at the start, every so many steps, on a signal to stop, and at the end.

    Attributes:
        signal: the one that stopped the run, if any.
    """

    state_key = "checkpointer"

    def __init__(self, recorder: Recorder, every_steps: int, on_save: Callable[[], None]) -> None:
        self.recorder, self.every_steps, self.on_save = recorder, every_steps, on_save
        self.ranks = recorder.learner.data.ranks
        self.signal: signal.Signals | None = None
        self.saved_step: int | None = None
        self._random_state: dict[str, Any] | None = None

    def listen(self) -> None:
        """Take over the signals from Lightning, which would stop mid-step or exit with 0."""
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:  # Lightning restores the original handlers when it is done
                signal.signal(number, self._on_signal)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._random_state is None:
            self._save(trainer)
        else:
            set_random_state(self._random_state)
            self.saved_step = self.recorder.learner.spent.steps

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        recorder = self.recorder
        # Ranks must stop after the same step, so they go by what they have told each other.
        if number := recorder.stop_signal if self.ranks.count > 1 else self.signal:
            self.signal, trainer.should_stop = signal.Signals(number), True
        if trainer.should_stop or recorder.learner.spent.steps % self.every_steps == 0:
            recorder.catch_up()
            healthy = recorder.row["loss"] <= BLOW_UP * loss_unit(recorder.first_loss or 0)
            if trainer.should_stop or healthy:
                self._save(trainer)

    def _on_signal(self, number: int, _: object) -> None:
        if self.signal == number == signal.SIGINT:  # a second Ctrl-C does not wait for the step
            raise KeyboardInterrupt
        self.request_stop(number)

    def request_stop(self, number: int) -> None:
        self.signal = signal.Signals(number)
        self.recorder.learner.request_stop(number)

    def _save(self, trainer: Trainer) -> None:
        learner, fallback = self.recorder.learner, self.recorder.fallback
        if not torch.stack([weight.isfinite().all() for weight in learner.parameters()]).all():
            fallback.recover(f"the weights are not finite after step {learner.spent.steps}")
        if learner.spent.steps % self.every_steps == 0:  # so that a stop changes nothing
            fallback.keep()
        trainer.save_checkpoint(self.recorder.folder.checkpoint, weights_only=False)
        self.saved_step = learner.spent.steps
        self.on_save()

    def state_dict(self) -> dict[str, Any]:
        return {"random": self.ranks.gather_objects(random_state())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._random_state = state_dict["random"][self.ranks.index]
