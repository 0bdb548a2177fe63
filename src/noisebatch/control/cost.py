"""The controller of the run with nothing to tune."""

import math
from dataclasses import dataclass

from noisebatch.control.auto import LARGEST_CHANGE, best_batch, step_costs
from noisebatch.control.base import BoundedController, Observation, State
from noisebatch.control.estimators import clip
from noisebatch.errors import POSITIVE

RUNG, STEPS_A_RUNG = 4, 3
LEAST_MULTIPLE = 1.5  # of the step's cost; below it, Muon's steps are mostly overhead


@dataclass(frozen=True, kw_only=True)
class CostController(BoundedController):
    """Climbs from the first batch until a step takes twice as long, and then follows `best_batch`.

    Attributes:
        step_cost: a step's fixed time over the time for one example; None to measure it. The
            climb depends on nothing else, so a rerun with the measured one is exact.
    """

    batch_size: int = 4
    min_batch: int = 4
    max_batch: int = 4096
    step_cost: float | None = None

    measure_every = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step_cost is not None:
            POSITIVE.check(step_cost=self.step_cost)

    def start(self) -> State:
        return super().start() | {"trials": 0, "first": math.inf, "seconds": math.inf, "top": 0}

    @property
    def reference_batch(self) -> float:
        """The usual first batch, since its own is only where the timing starts."""
        return BoundedController.batch_size

    def is_timing(self, state: State) -> bool:
        return not state["top"]

    def size(self, state: State) -> int:
        return round(state["size"]) if self.is_timing(state) else super().size(state)

    def update(self, state: State, seen: Observation) -> State:
        if self.is_timing(state):
            return self._after_trial(state, seen)
        target = self._target(self.costs(state)["step_cost"], seen)
        change = clip(math.log(target / state["size"]), LARGEST_CHANGE)
        return state | {"size": state["size"] * math.exp(change)}

    def costs(self, state: State) -> dict[str, float]:
        return {} if self.is_timing(state) else self._costs_at(state, int(state["top"]))

    def _after_trial(self, state: State, seen: Observation) -> State:
        # The fastest trial is the one that nothing else disturbed.
        state = state | {
            "trials": state["trials"] + 1,
            "seconds": min(state["seconds"], seen.seconds),
        }
        if state["trials"] % STEPS_A_RUNG:
            return state
        size, first = round(state["size"]), round(self.first_size)
        state |= {"first": state["seconds"]} if size == first else {}
        cost = self._costs_at(state, size)["step_cost"]
        if size < min(cost + 2 * first, self.max_batch):
            return state | {"size": self.clamp(RUNG * size), "seconds": math.inf}
        return state | {"top": size, "size": self._target(cost, seen)}

    def _costs_at(self, state: State, top: int) -> dict[str, float]:
        first = round(self.first_size)
        costs = step_costs(first, state["first"], top, state["seconds"])
        below = first * RUNG ** (math.ceil(math.log(top / first, RUNG) - 1e-9) - 1)
        # At least what made it climb past the rung below.
        measured = max(costs["step_cost"], below - 2 * first + 1)
        return costs | {"step_cost": self.step_cost or measured}

    def _target(self, cost: float, seen: Observation) -> float:
        scale = seen.noise_scale if math.isfinite(seen.noise_scale) else 0
        return self.clamp(max(best_batch(scale, cost, seen.normalized), LEAST_MULTIPLE * cost))
