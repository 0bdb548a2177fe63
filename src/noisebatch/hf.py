"""Callbacks for Hugging Face's `Trainer`: `from noisebatch.hf import NoiseMonitor`."""

import inspect
import logging
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from noisebatch.errors import InputError
from noisebatch.integrations.adapting.adapter import DEFAULT_GROWTH, Adapter, Adapting
from noisebatch.integrations.loaders import population_of
from noisebatch.integrations.loop.held_steps import HeldSteps
from noisebatch.integrations.loop.hooks import LoopHooks
from noisebatch.integrations.watcher import Watcher, Watching

__all__ = ["AdaptiveBatch", "NoiseMonitor"]

log = logging.getLogger("noisebatch")
STATE_FILE = "noisebatch.pt"


class NoiseMonitor(Watching, TrainerCallback):
    """Adds `grad_variance`, `snr` and `noise_scale` to the Trainer's logs, and changes nothing.

    It takes the arguments of `noisebatch.NoiseMonitor`, and is saved in each checkpoint.
    """

    def __init__(self, micro_batch: int = 16, **options: Any) -> None:
        self._watch_with(Watcher(micro_batch, **options))

    def _watch_with(self, watcher: Watcher) -> None:
        self.watcher, self._logs = watcher, _Logs()
        self._hooks: LoopHooks | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.close()  # a Trainer says nothing when it fails
        self._trainer, checkpoint = _running_trainer()
        trainer, handler = self._trainer, self._trainer.callback_handler
        others = [each for each in handler.callbacks if each not in (self, self._logs)]
        if any(isinstance(each, NoiseMonitor) for each in others):
            raise InputError("use one of NoiseMonitor and AdaptiveBatch; both log the same figures")
        is_fsdp1 = trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
        if trainer.is_deepspeed_enabled or is_fsdp1:
            raise InputError(f"{type(self).__name__} needs one device, DDP or FSDP2")
        # Figures must be in the logs before they are reported, and other callbacks' wishes known.
        handler.callbacks = [self._logs, *others, self]
        if checkpoint and (saved := Path(checkpoint, STATE_FILE)).is_file():
            self._resume(torch.load(saved, args.device, weights_only=True))
        population = population_of(given["train_dataloader"])
        model, report = trainer.model_wrapped, self._logs.figures.update
        self._hooks = LoopHooks(self.watcher, model, trainer.optimizer, population, report)
        self._hooks.attach()
        self.watcher.expect(args.gradient_accumulation_steps)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        folder = Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        if args.should_save and not args.save_only_model and folder.is_dir():
            # A kill must not leave half a file in a checkpoint that is whole otherwise.
            torch.save(self.state_dict(), partial := folder / f"{STATE_FILE}.partial")
            partial.replace(folder / STATE_FILE)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.close()
        if self.recommendation is not None and state.is_world_process_zero:
            log.warning("noisebatch recommends %s.", self.recommendation)

    def close(self) -> None:
        """Take all hooks off the model and the optimizer. The end of training does it too."""
        if self._hooks is not None:
            self._hooks.close()
        self._hooks = None

    def _resume(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)


class AdaptiveBatch(Adapting, NoiseMonitor):
    """`NoiseMonitor`, and a batch that follows the noise scale. It also logs `batch_size`.

    It takes the arguments of `noisebatch.AdaptiveBatch`. To grow the batch k times, k − 1 steps are
    held back. They still count in `global_step` and for the schedule.
    """

    def __init__(self, C: float | None = None, **options: Any) -> None:
        self._watch_with(Adapter(C, **options, join=False))
        self._held_steps: HeldSteps | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        super().on_train_begin(args, state, control, **given)
        assert self._hooks is not None
        self._held_steps = HeldSteps(self.watcher, self._hooks, self._trainer.optimizer)
        start = self._trainer.get_total_train_batch_size(args)
        self.watcher.set_up([start], start, afresh=state.global_step == 0)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = state.global_step + 1
        intervals = [
            args.eval_strategy == "steps" and state.eval_steps,
            args.save_strategy == "steps" and state.save_steps,
            state.logging_steps > DEFAULT_GROWTH and state.logging_steps,
        ]
        is_due = any(interval and step % interval == 0 for interval in intervals)
        is_last = self._trainer.accelerator.gradient_state.end_of_dataloader
        self.watcher.begin_window(must_step=is_due or is_last or step >= state.max_steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_over = control.should_training_stop or control.should_epoch_stop
        if is_over or control.should_evaluate or control.should_save:
            self._release(args)
        self._logs.note_hold(self.watcher.has_held)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._release(args)

    def close(self) -> None:
        if self._held_steps is not None:
            self._held_steps.close()
        self._held_steps = None
        super().close()

    def _resume(self, state: dict[str, Any]) -> None:
        if "start" in state:  # and not a monitor's
            super()._resume(state)

    def _release(self, args: Any) -> None:
        """Step on what is held, as the Trainer would."""
        trainer = self._trainer
        if self.watcher.has_held:
            assert self._hooks is not None and trainer.optimizer is not None
            self._logs.figures.update(self.watcher.release())
            if args.max_grad_norm > 0:
                trainer.accelerator.clip_grad_norm_(self.watcher.parameters, args.max_grad_norm)
            with self._hooks.looking_away():
                trainer.optimizer.step()
            trainer.model_wrapped.zero_grad()


class _Logs(TrainerCallback):
    """Puts the latest figures into each training log."""

    def __init__(self) -> None:
        self.figures: dict[str, float] = {}
        self._is_held = False

    def note_hold(self, is_held: bool) -> None:
        self._is_held = is_held

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        for entry in (logs, state.log_history[-1]) if "loss" in logs else ():
            if self._is_held:  # the Trainer has seen no gradient
                entry.pop("grad_norm", None)
            entry.update((k, v) for k, v in self.figures.items() if k != "grad_norm")


def _running_trainer() -> tuple[Trainer, str | None]:
    """And the checkpoint that it resumes from. A callback is given neither."""
    frame = inspect.currentframe()
    while frame is not None:
        names = frame.f_locals
        if isinstance(names.get("self"), Trainer) and "resume_from_checkpoint" in names:
            return names["self"], names["resume_from_checkpoint"]
        frame = frame.f_back
    raise InputError("this callback is for transformers.Trainer")
