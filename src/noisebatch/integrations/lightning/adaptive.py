"""A noise-controlled batch for anyone's LightningModule."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from noisebatch.control import AutoController, Controller, Job, VarianceController
from noisebatch.control.base import A_CONTROLLER
from noisebatch.errors import InputError
from noisebatch.integrations.lightning.monitor import NoiseMonitor, do_nothing, loader_batch_size
from noisebatch.integrations.step_gain import StepGain
from noisebatch.tensors.norms import total_norm
from noisebatch.tensors.private import unscales_in_its_step

DEFAULT_GROWTH = 16


class AdaptiveBatch(NoiseMonitor):
    """`NoiseMonitor`, and a batch that follows the noise scale. It also logs `batch_size`.

    The loader is left alone. To grow the batch k times, k − 1 optimizer steps are held back, and
    the next takes the mean of their gradients. A held step still counts in `global_step` and for
    schedulers, so a schedule ends where it did. Nothing is held past the end of an epoch, or for
    longer than the interval between validations.

    Args:
        C: the batch aims at C / micro_batch times the noise scale. Left out, it aims at the fewest
            steps that keep the accuracy.
        coupling: how the learning rate follows the batch: `none` (the default with a C), `linear`,
            `sqrt` or `noise` (the default without). Schedulers never see the factor, which is
            logged as `lr_gain`.
        max_batch: by default, 16 times the starting batch. That is the loader's batch times
            accumulation and devices, and it is also the smallest.
        controller: one from `noisebatch.control`, or your own, in place of those three.
        options: as for `NoiseMonitor`.
    """

    def __init__(
        self,
        C: float | None = None,
        *,
        coupling: str | None = None,
        max_batch: int | None = None,
        controller: Controller | None = None,
        **options: Any,
    ) -> None:
        given = {"coupling": coupling, "smoothing": options.pop("smoothing", None)}
        given = {name: value for name, value in given.items() if value is not None}
        sized = {"micro_batch": options.pop("micro_batch")} if "micro_batch" in options else {}
        self._grows_by_default = controller is None and max_batch is None
        if controller is None:
            largest = 1 if max_batch is None else int(max_batch)
            bounds: Any = {"min_batch": 1, "max_batch": largest, **given}
            auto = partial(AutoController, goal="steps")
            controller = auto(**bounds) if C is None else VarianceController(C=C, **bounds)
        elif given or C is not None or max_batch is not None:
            raise InputError("give C, coupling, max_batch and smoothing to the controller itself")
        A_CONTROLLER.check(controller=controller)
        if controller.probe_every:
            raise InputError("only noisebatch.train can run the passes that probe the curvature")
        self._controller: Controller = controller.having(**sized)
        super().__init__(self._controller.micro_batch, **options)
        self._step_gain = StepGain()
        self._skipped_hooks = ExitStack()
        self._start = 0  # the user's own batch
        self._setup: list[int | None] = []  # what it follows from
        self._held: dict[int, Tensor] = {}  # summed gradients, by position in the optimizer
        self._held_windows = self._held_batches = 0
        self._last_of_epoch = self._backpropagated = False

    @property
    def batch_size(self) -> int | None:
        """The next step's batch. None until training has shown the starting one."""
        return self.decider.batch_size if self._start else None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            self._setup = []  # another fit may bring another loader

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        optimizer = trainer.optimizers[0]
        if isinstance(optimizer, torch.optim.LBFGS) or getattr(optimizer, "needs_closure", False):
            raise InputError(
                f"AdaptiveBatch cannot hold back the steps of {type(optimizer).__name__}, which "
                "evaluates the loss itself; use NoiseMonitor, or another optimizer"
            )
        if self._scaler and unscales_in_its_step(optimizer):
            raise InputError(
                "AdaptiveBatch needs unscaled gradients, which a fused optimizer does not give "
                "under 16-mixed precision; pass fused=False, or use bf16-mixed"
            )
        self._step_gain.attach(optimizer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step_gain.detach()
        super().on_train_end(trainer, pl_module)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._last_of_epoch = trainer.is_last_batch or batch_idx + 1 >= trainer.num_training_batches
        self._backpropagated = False
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        setup = [loader_batch_size(trainer), super()._batches_in_step(trainer)]
        if setup != self._setup:
            self._setup = setup
            examples, *_ = self.meter.planner.readings_of(batch, self.batch_axis)[1].values()
            self._begin(examples * super()._batches_in_step(trainer))
            self.decider.serve(self._job(trainer))
        self._step_gain.set(self.decider.gain((self._held_windows + 1) * self._start))

    def _job(self, trainer: Trainer) -> Job:
        return super()._job(trainer)._replace(batch=self._start)

    def _begin(self, start: int) -> None:
        bounds: Any = {"max_batch": DEFAULT_GROWTH * start} if self._grows_by_default else {}
        controller = self._controller.having(**bounds).in_multiples_of(start)
        self.decider.rebound(controller, restart=start != self._start)
        self._start = start

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_after_backward(trainer, pl_module)
        self._held_batches += 1
        self._backpropagated = True

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        self._end_pass()
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        scaled = self._scaler is not None
        if scaled and not self._backpropagated:  # Lightning skips this step, and its gradients
            self._discard()
            return
        self._held_windows += 1
        used = self._held_windows * self._start
        if used < self.decider.batch_size and not self._must_step(trainer):
            self._hold(parameters)
            self._skip_gradient_hooks(trainer, pl_module)
            return
        released = bool(self._held)
        if released:
            self._release(parameters, trainer.accumulate_grad_batches / self._held_batches)
        self._end_step(trainer, 1.0, summed=not released, examples=used)
        self._report(trainer, {"batch_size": float(used), "lr_gain": self._step_gain.factor})
        # The scaler has checked only the last window for overflow.
        gradients = (parameter.grad for parameter in parameters if parameter.grad is not None)
        if scaled and self._held_windows > 1 and not total_norm(gradients).isfinite():
            optimizer.zero_grad()
            self._skip_gradient_hooks(trainer, pl_module)
        self._discard()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        self._skipped_hooks.close()
        super().on_train_batch_end(trainer, pl_module, *args)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        self._skipped_hooks.close()
        self._step_gain.detach()
        self._discard()
        super().on_exception(trainer, pl_module, *args)

    def _must_step(self, trainer: Trainer) -> bool:
        """Whether holding must end. Early stopping must never see the same weights twice."""
        interval = (trainer.enable_validation and trainer.val_check_batch) or math.inf
        spans_interval = (self._held_windows + 1) * trainer.accumulate_grad_batches > interval
        last = self._last_of_epoch or trainer.global_step + 1 == trainer.max_steps
        return spans_interval or last or trainer.should_stop

    def _skip_gradient_hooks(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Keep a step without gradients from the code that inspects or clips them."""
        others = [each for each in trainer.callbacks if each is not self]  # type: ignore[attr-defined]
        hooks = [(each, "on_before_optimizer_step") for each in (*others, pl_module)]
        for owner, name in [*hooks, (pl_module, "configure_gradient_clipping")]:
            own = vars(owner)
            if name in own:
                self._skipped_hooks.callback(own.__setitem__, name, own[name])
            else:
                self._skipped_hooks.callback(own.pop, name)
            own[name] = do_nothing

    def _hold(self, parameters: list[Tensor]) -> None:
        for slot, parameter in enumerate(parameters):
            if (gradient := parameter.grad) is not None:
                held = self._held[slot].to(gradient) if slot in self._held else None
                # A copy, since DDP may reuse the gradient's memory.
                self._held[slot] = gradient.clone() if held is None else held.add_(gradient)
                parameter.grad = None

    def _release(self, parameters: list[Tensor], factor: float) -> None:
        self._hold(parameters)
        for slot, total in self._held.items():
            parameters[slot].grad = total.to(parameters[slot]).mul_(factor)

    def _discard(self) -> None:
        self._held, self._held_windows, self._held_batches = {}, 0, 0
        self.meter.discard()

    def _batches_in_step(self, trainer: Trainer) -> int:
        windows = math.ceil(self.decider.batch_size / self._start) if self._start else 1
        return max(windows, self._held_windows + 1) * super()._batches_in_step(trainer)

    def _on_window_backpropagated(self, trainer: Trainer) -> None:
        """Nothing: the step may go on for more windows."""

    def _on_window_end(self) -> None:
        """Nothing: the step may go on for more windows."""

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "start": (self._start, self._setup),
            "held": (self._held, self._held_windows, self._held_batches),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._start, self._setup = state_dict["start"]
        self._held, self._held_windows, self._held_batches = state_dict["held"]
        if self._start:
            self._begin(self._start)
