"""A watcher that also acts: several of the user's windows become one step."""

import logging
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from noisebatch.control import Controller, Job, SavingController, VarianceController
from noisebatch.control.base import A_CONTROLLER
from noisebatch.errors import InputError
from noisebatch.formats.migrations import current_adapter_state
from noisebatch.integrations.adapting.held import Held
from noisebatch.integrations.adapting.joiner import Joiner
from noisebatch.integrations.adapting.step_gain import StepGain
from noisebatch.integrations.watcher import Watcher, Watching
from noisebatch.noise.tally import Tally
from noisebatch.tensors.device import Scale

log = logging.getLogger("noisebatch")
DEFAULT_GROWTH = 16


class Adapter(Watcher):
    """Each window begins with `begin_window`. If it `holds`, the optimizer's step is to be skipped.

    The arguments are those of `AdaptiveBatch`, and `shows_gradients`, which leaves a copy of held
    gradients in `.grad`.

    Attributes:
        start: the user's own batch; 0 until it is known.
        setup: the numbers that `start` follows from.
    """

    def __init__(
        self,
        C: float | None = None,
        *,
        coupling: str | None = None,
        max_batch: int | None = None,
        step_cost: float | None = None,
        controller: Controller | None = None,
        join: bool | None = None,
        shows_gradients: bool = False,
        **options: Any,
    ) -> None:
        settings = {"C": C, "coupling": coupling, "max_batch": max_batch, "step_cost": step_cost}
        settings["smoothing"] = options.pop("smoothing", None)
        given = {name: value for name, value in settings.items() if value is not None}
        if controller is not None and given:
            raise InputError(f"give {' and '.join(given)} to the controller itself")
        self._grows_by_default = controller is None and max_batch is None
        controller = _controller_for(given) if controller is None else controller
        A_CONTROLLER.check(controller=controller)
        if controller.probe_every:
            raise InputError("only noisebatch.train can run the passes that probe the curvature")
        sized = {"micro_batch": options.pop("micro_batch")} if "micro_batch" in options else {}
        self._controller: Controller = controller.having(**sized)
        super().__init__(self._controller.micro_batch, **options)
        self.joiner, self.start, self.holds = Joiner(join), 0, False
        self.setup: list[int | None] = []
        self._gain, self._held = StepGain(), Held()
        self._held_windows, self._joined = 0, 1
        self._weight, self._is_rescaled = 0.0, False  # of the pass in progress
        self._shows_gradients = shows_gradients
        self._has_named = self._discards_passes = False
        self._before_window: tuple[Held, Tally | None] | None = None
        self._wrappers: Sequence[DistributedDataParallel] = []

    def attach(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        wrappers: Sequence[DistributedDataParallel],
        population: int | None,
    ) -> None:
        refuse_closures(optimizer)
        super().attach(model, optimizer, wrappers, population)
        self._wrappers = wrappers
        self.decider.serve(self._job())
        self._gain.detach()
        self._gain.attach(optimizer)

    def detach(self) -> None:
        self._gain.detach()
        super().detach()
        self._wrappers = []

    def set_up(self, setup: list[int | None], start: int, afresh: bool = False) -> None:
        """The user's batch is `start`, for as long as the numbers in `setup` stay."""
        controller = self._controller
        if self._grows_by_default:
            controller = controller.having(max_batch=DEFAULT_GROWTH * start)
        elif self.start and controller.bounds[1] < start:  # only a first start is the user's slip
            controller = controller.having(max_batch=start)
        self.decider.rebound(controller.in_multiples_of(start), afresh or start != self.start)
        self.start, self.setup = start, setup
        self.decider.serve(self.decider.job._replace(batch=start))

    @property
    def has_held(self) -> bool:
        return bool(self._held.aside)

    @property
    def needs_backward(self) -> bool:
        return super().needs_backward or self._has_several or self._checks_loss

    def take(self, pending: deque[Any], more: Iterator[Any], room: float) -> tuple[Any, int]:
        """The next pass's batch, and how many of the loader's it joins: at most `room`."""
        wanted = int(min(max(self._windows_wanted - self._held_windows, 1), room))
        if self.passes > 1:  # one who accumulates is short of memory
            self.joiner.decline()
        if wanted > 1 and self.joiner.may_join:
            inventory = self.meter.meet(self._model, self.parameters)
            if self.meter.calibration.found_coupled or self.meter.planner.mixes_examples:
                self.joiner.hesitate("the loss compares the examples of a batch")
            if inventory.is_compiled:
                self.joiner.hesitate("each size would be compiled anew")
        if wanted > 1 and self.joiner.obstacle and self.ranks.leads and not self._has_named:
            self._has_named = True
            log.warning(
                "noisebatch accumulates and does not join batches: %s", self.joiner.obstacle
            )
        return self.joiner.take(pending, more, wanted, self.ranks)

    def begin_window(self, joined: int = 1, must_step: bool = False) -> None:
        """It stands for `joined` of the user's windows."""
        self._joined, self._backward_calls, windows = joined, 0, self._held_windows + joined
        self.holds = windows < self._windows_wanted and not must_step
        if not self.holds:
            self._set_gain(windows)

    def continue_window(self, must_step: bool) -> None:
        """Another batch has come with no step between, so the window stands for one batch."""
        self.windows, self._joined = self.windows + self._joined - 1, 1
        if must_step or not self.holds:
            self.holds = False
            self._set_gain(self._held_windows + 1)

    def around_forward(self) -> ExitStack:
        """DDP decides in the forward pass whether to reduce."""
        stack = ExitStack()
        for wrapper in self._wrappers if self.holds else ():
            stack.enter_context(wrapper.no_sync())
        return stack

    def begin_backward(self, loss: Tensor, scale: Scale, part: float | None = None) -> None:
        if self._discards_passes and self.has_held and not self._backward_calls:
            self._before_window = self._held.copy(), self.meter.tally
        is_sum = self._checks_loss and self.joiner.is_sum(loss, scale, self._joined, self.ranks)
        unit = scale if is_sum else scale / self._joined
        self._scale, self._is_rescaled = scale, self._has_several or is_sum
        self._weight = self._listen(loss, unit, self._joined, part)
        if self._is_rescaled:
            self._held.bring_back(self.parameters, unit)

    def put_aside(self) -> None:
        """Take what is held out of `.grad`."""
        if self._held.weight:
            self._held.put_aside(self.parameters)

    def release(self) -> dict[str, float]:
        """Between windows, put what is held into `.grad`, for a step that cannot wait."""
        self.share_held()
        self._joined, self.holds = 0, False
        self._set_gain(self._held_windows)
        return self.end_window()

    def share_held(self) -> None:
        """Give every rank the same held gradients. All of them must call this."""
        if self._wrappers and self.has_held:
            self._held.average(self.parameters, self.ranks)

    def end_window(self) -> dict[str, float]:
        self.drop_pass()
        self.windows += self._joined
        self._held_windows += self._joined
        holds, self.holds, self._joined, self._before_window = self.holds, False, 1, None
        if holds:
            self._backward_calls = 0
            return {}
        if self.has_held:  # the last batch had no backward pass
            self._held.bring_back(self.parameters, self._scale / self._held.weight)
        size, was_futile = self._held_windows * self.start, self.decider.is_futile
        figures = self._end_step(self._held_windows == 1, size or None)
        self._held, self._held_windows = Held(), 0
        if self.decider.is_futile and not was_futile and self.ranks.leads:
            log.warning("noisebatch keeps your batch of %d: a larger one saves no time", self.start)
        return figures | ({"batch_size": float(size), "lr_gain": self._gain.factor} if size else {})

    def postpone(self) -> None:
        """The window's step will be skipped, so what is held stays so."""
        self.holds = self.holds or self.has_held

    def discard_window(self) -> None:
        """The first time, all that is held goes too. From then on, a copy of it is kept."""
        earlier, windows, self._discards_passes = self._before_window, self._held_windows, True
        super().discard_window()
        if earlier is not None:
            self._held, self._held_windows = earlier[0], windows
            self.meter.discard(back_to=earlier[1])
        self._set_gain(self._held_windows + self._joined)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "start": (self.start, self.setup),
            "held": vars(self._held) | {"aside": dict(self._held.aside)},
            "discards_passes": self._discards_passes,
            "held_windows": self._held_windows,
            "joiner": self.joiner.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = current_adapter_state(state_dict)
        super().load_state_dict(state)
        self.start, setup = state["start"]
        if self.start:
            self.set_up(setup, self.start)
        self._held, self._held_windows = Held(**state["held"]), state["held_windows"]
        self._discards_passes = state.get("discards_passes", False)
        self.joiner.load_state_dict(state["joiner"])

    @property
    def _windows_wanted(self) -> int:
        return math.ceil(self.decider.batch_size / self.start) if self.start else 1

    @property
    def _checks_loss(self) -> bool:
        return self.joiner.is_checking and (self._windows_wanted > 1 or self.decider.timing)

    @property
    def _has_several(self) -> bool:
        """Whether the step has other windows than this one."""
        return self.holds or self._held_windows > 0

    @property
    def _is_one_pass(self) -> bool:
        return super()._is_one_pass and not self._has_several

    @property
    def _may_update(self) -> bool:
        return not self.holds

    def _forget_passes(self) -> None:
        super()._forget_passes()
        self._held, self._held_windows, self._before_window = Held(), 0, None

    def _arrange_gradient(self, is_last: bool | None) -> None:
        if not self._is_rescaled:
            return
        held, parameters = self._held, self.parameters
        held.add(self._weight)
        if not self.holds and is_last is not False:
            held.bring_back(parameters, self._scale / held.weight)
        elif is_last is None:  # or else the caller chooses the moment
            self.put_aside()
            # A GradScaler refuses a step with no gradient.
            if self._shows_gradients or isinstance(self._scale, Tensor):
                held.leave_copy(parameters, self._scale / held.weight)

    def _count_passes(self, passes: int) -> None:
        self.passes = max(self.passes, passes)  # an epoch's last window may be short

    def _set_gain(self, windows: int) -> None:
        if self.start and self._controller.coupling != "none":
            gain = self.decider.gain(windows * self.start)
            self._gain.set(gain, windows, self.decider.gradual_multiple)

    def _job(self) -> Job:
        return super()._job()._replace(batch=self.start or None)


class Adapting(Watching):
    """What users can ask of anything that sets their batch."""

    watcher: Adapter

    @property
    def batch_size(self) -> int | None:
        """The next step's batch. None until training has shown the starting one."""
        return self.decider.batch_size if self.watcher.start else None

    @property
    def step_cost(self) -> float | None:
        """A step's fixed time over the time for one example. Give it to repeat the run."""
        return self.decider.costs.get("step_cost")


def refuse_closures(optimizer: Optimizer) -> None:
    if isinstance(optimizer, torch.optim.LBFGS) or getattr(optimizer, "needs_closure", False):
        raise InputError(
            f"the steps of {type(optimizer).__name__} cannot be held back, since it evaluates the "
            "loss itself; use a monitor, or another optimizer"
        )


def _controller_for(given: dict[str, Any]) -> Controller:
    settings: Any = {"min_batch": 1} | given
    settings["max_batch"] = int(given.get("max_batch", 1))
    if "C" not in given:
        return SavingController(**settings)
    if "step_cost" in given:
        raise InputError("a C sets the batch whatever a step costs; give C or step_cost")
    return VarianceController(**{"coupling": "noise"} | settings)
