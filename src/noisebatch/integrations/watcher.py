"""What every framework's monitor has: a meter, a decider, and the order in which they are told."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from noisebatch.control import Controller, Decider, FixedController, Job
from noisebatch.control.coupling import takes_normalized_steps
from noisebatch.control.recommendation import Recommendation
from noisebatch.formats.migrations import FORMAT, current_noise_state
from noisebatch.integrations.pace import Pace
from noisebatch.integrations.parallel import ranks_of
from noisebatch.noise.meter import NoiseMeter
from noisebatch.noise.reading import Reading
from noisebatch.tensors.device import Scale, now, synchronize
from noisebatch.tensors.ranks import ALONE
from noisebatch.tensors.sandbox import Losses


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


class Watcher:
    """Follows someone's training. A window is the passes before one of its optimizer steps.

    Each pass is `begin_pass`, `begin_backward` and `end_backward`. Then comes `end_window`.
    The arguments are those of `NoiseMonitor`.

    Attributes:
        passes: those that a window is expected to have on this rank.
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
        self.ranks, self.passes, self.windows = ALONE, 1, 0
        self._scale: Scale = 1.0
        self._backward_calls = 0  # in this window
        self._pass = ExitStack()
        self._begin_backward: Callable[..., None] | None = None

    def attach(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        wrappers: Sequence[DistributedDataParallel],
        population: int | None,
    ) -> None:
        self._model, self._optimizer, self._population = model, optimizer, population
        self.ranks, self._is_agreed = ranks_of(model, wrappers), False
        if self.decider.steps:
            self.meter.meet(model, self.parameters)

    def detach(self) -> None:
        self.discard()
        for name in ("_model", "_optimizer"):
            vars(self).pop(name, None)

    @property
    def parameters(self) -> list[Tensor]:
        return parameters_of(self._optimizer)

    @property
    def measuring(self) -> bool:
        return (self._pace or self.decider).measuring

    @property
    def needs_backward(self) -> bool:
        """Whether it must be told of this step's backward passes."""
        return self.measuring or self.meter.calibration.is_following

    def expect(self, passes: int) -> None:
        self.passes = passes

    def begin_pass(self, batch: Any, rerun: Losses | None = None) -> None:
        self.drop_pass()
        if self.measuring:
            watching = self.meter.watch(
                self._model,
                batch,
                rerun,
                among=self.parameters,
                alone=self._is_one_pass,
                example_weights=self.weights and self.weights(batch),
                batch_axis=self.batch_axis,
            )
            self._begin_backward = self._pass.enter_context(watching)

    def around_forward(self) -> ExitStack:
        """Already entered, and to be closed after the forward pass."""
        return ExitStack()

    def begin_backward(self, loss: Tensor, scale: Scale, part: float | None = None) -> None:
        """`loss` is `scale` times `part` of the pass's mean loss.

        Without a `part`, the window's gradient counts as the loop leaves it.
        """
        self._scale = scale
        self._listen(loss, scale, 1, part)

    def end_backward(self, is_last: bool | None = None) -> None:
        """`is_last` says whether the window is over. If that is unknown, `.grad` is noted now."""
        self._begin_backward = None
        self._pass.close()
        self._backward_calls += 1
        self._arrange_gradient(is_last)
        if is_last is None and self._may_update:
            self.meter.keep_gradient(self._scale, self._backward_calls == 1)

    def drop_pass(self) -> None:
        """Forget a pass that has had no backward."""
        if self._begin_backward is not None:
            self._begin_backward = None
            # As if it had failed, so that the meter does not count it.
            self._pass.__exit__(GeneratorExit, GeneratorExit(), None)

    def end_window(self) -> dict[str, float]:
        """Returns the figures to log."""
        self.drop_pass()
        self.windows += 1
        return self._end_step(summed=True)

    def discard(self) -> None:
        """Forget the step in progress."""
        self.drop_pass()
        self._forget_passes()

    def discard_window(self) -> None:
        """The loop has thrown away the gradients so far. The pass in progress stays."""
        self._forget_passes()

    def state_dict(self) -> dict[str, Any]:
        parts = {"decider": self.decider.state_dict(), "meter": self.meter.state_dict()}
        return {"format": FORMAT, "windows": self.windows, "passes": self.passes, **parts}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = current_noise_state(state_dict)
        self.decider.load_state_dict(state["decider"])
        self.meter.load_state_dict(state["meter"])
        self.windows, self.passes = state.get("windows", 0), state.get("passes", 1)

    @property
    def _is_one_pass(self) -> bool:
        return self.passes == self.ranks.count == 1

    @property
    def _may_update(self) -> bool:
        return True

    def _count_passes(self, passes: int) -> None:
        self.passes = passes or self.passes

    def _forget_passes(self) -> None:
        self.meter.discard()
        self._backward_calls = 0

    def _arrange_gradient(self, is_last: bool | None) -> None:
        """A monitor leaves it as it is."""

    def _listen(self, loss: Tensor, unit: Scale, batches: int, part: float | None) -> float:
        """`loss` is `unit` times that of so many batches. Returns the pass's weight."""
        # Without parts, the first pass makes the window's weights add up to one.
        weight = batches * (float(self._backward_calls == 0) if part is None else part)
        if self._begin_backward is not None:
            self._begin_backward(loss, batches, weight, unit)
        return weight

    def _job(self) -> Job:
        rate = float(self._optimizer.param_groups[0].get("lr") or 0)
        return Job(rate, None, self._population, takes_normalized_steps(self._optimizer.defaults))

    def _end_step(self, summed: bool, examples: int | None = None) -> dict[str, float]:
        decider, device = self.decider, self._optimizer.param_groups[0]["params"][0].device
        if not self._is_agreed:  # ranks that read differently would choose different batches
            sizes, self._is_agreed = set(self.ranks.gather(self._population or 0)[0]), True
            self._population = self._population if len(sizes) == 1 else None
        reading = self.meter.read(self._scale, self._population, self.ranks, summed, examples)
        if decider.timing:
            synchronize(device)
        decider.serve(self._job())
        figures = decider.update(reading, self.ranks.largest, examples)
        if self._pace is not None:
            self._pace.end_step(now(device), self.ranks.largest)
        if reading is not None:
            self.reading = reading
            self._count_passes(self._backward_calls)
        self._backward_calls = 0
        if reading is None or not math.isfinite(reading.grad_norm):  # an overflow
            return {}
        return {name: value for name, value in figures.items() if not math.isnan(value)}


class Watching:
    """What users can ask of any monitor."""

    watcher: Watcher

    @property
    def reading(self) -> Reading | None:
        """That of the latest step that was measured."""
        return self.watcher.reading

    @property
    def noise_scale(self) -> float:
        """The estimate that was logged last."""
        return self.decider.noise_scale

    @property
    def recommendation(self) -> Recommendation | None:
        """A batch size, a range and a learning rate. None until there are ten readings."""
        return self.decider.recommendation

    @property
    def decider(self) -> Decider:
        return self.watcher.decider

    @property
    def meter(self) -> NoiseMeter:
        return self.watcher.meter

    def state_dict(self) -> dict[str, Any]:
        return self.watcher.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.watcher.load_state_dict(state_dict)
