"""The controller for someone else's job, whose batch and rate are already tuned."""

import math
import statistics
from dataclasses import dataclass

from noisebatch.control.auto import LARGEST_CHANGE, step_costs
from noisebatch.control.base import BoundedController, Observation, State
from noisebatch.control.estimators import clip
from noisebatch.errors import POSITIVE

RAMP = 80  # a step has k of the user's batches only after RAMP k²; a short job needs its steps
TRIALS, LARGE_TRIALS, TRIAL_MULTIPLE = 13, (5, 3, 1), 4  # each large one costs the job steps
LEAST_SAVING = 0.15  # of the time of the user's batch
USEFUL_COSTS = 16  # a batch of this many times the step's cost has little left to save
FIRST_READINGS, GAP_GROWTH, LONGEST_GAP = 10, 0.1, 100


@dataclass(frozen=True, kw_only=True)
class SavingController(BoundedController):
    """Grows the batch up to the noise scale, if that saves time.

    Once the noise first allows it, a few steps of two sizes are timed. They are taken
    even if `step_cost` is given, so that a rerun with the measured one is exact.

    Attributes:
        step_cost: a step's fixed time over the time for one example; None to measure it.
    """

    coupling: str = "capped"
    step_cost: float | None = None

    couples_trials = is_gradual = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step_cost is not None:
            POSITIVE.check(step_cost=self.step_cost)

    def start(self) -> State:
        counts = dict.fromkeys(["steps", "examples", "next_reading", "trials_left"], 0.0)
        return super().start() | counts

    def wants_reading(self, state: State, step: int) -> bool:
        return state["steps"] >= state["next_reading"] and not self.is_timing(state)

    def is_timing(self, state: State) -> bool:
        return state["trials_left"] > 0

    def size(self, state: State) -> int:
        multiple = round(state["size"] / self.min_batch)
        if self.is_timing(state):
            multiple = TRIAL_MULTIPLE if state["trials_left"] in LARGE_TRIALS else 1
        return int(self.clamp(multiple * self.min_batch))

    def update(self, state: State, seen: Observation) -> State:
        examples, steps = seen.examples or self.size(state), state["steps"] + 1
        state = state | {"steps": steps, "examples": state["examples"] + examples}
        if self.is_timing(state):
            return self._after_trial(state, examples, seen.seconds)
        if seen.reading is not None and steps >= FIRST_READINGS:
            state["next_reading"] = steps + min(GAP_GROWTH * steps, LONGEST_GAP)
        if math.isnan(seen.noise_scale):
            return state
        ramp = math.sqrt(self.min_batch * state["examples"] / RAMP)
        allowed = self.clamp(min(seen.noise_scale, ramp))
        if "step_cost" not in state:
            return state | {"trials_left": TRIALS if allowed >= 1.5 * self.min_batch else 0}
        useful = USEFUL_COSTS * self.costs(state)["step_cost"]
        target = self.min_batch if self.is_futile(state) else self.clamp(min(allowed, useful))
        change = clip(math.log(target / state["size"]), LARGEST_CHANGE)
        return state | {"size": state["size"] * math.exp(change)}

    def costs(self, state: State) -> dict[str, float]:
        names = ("step_cost", "seconds_per_step", "seconds_per_example")
        costs = {name: state[name] for name in names if name in state}
        return costs | ({"step_cost": self.step_cost} if costs and self.step_cost else {})

    def is_futile(self, state: State) -> bool:
        cost = self.costs(state).get("step_cost", math.inf)
        return cost < LEAST_SAVING * (cost + self.min_batch)

    def _after_trial(self, state: State, examples: int, seconds: float) -> State:
        left = int(state["trials_left"])
        state |= {"trials_left": left - 1, f"examples {left}": examples, f"seconds {left}": seconds}
        if left > 1:
            return state
        trials = [
            (state.pop(f"examples {n}"), state.pop(f"seconds {n}")) for n in range(1, TRIALS + 1)
        ]
        small, large = min(trials)[0], max(trials)[0]
        quick, slow = (statistics.median(t for n, t in trials if n == m) for m in (small, large))
        if small == large:  # the job left no room for a larger step
            return state | {"step_cost": LEAST_SAVING * self.min_batch}
        return state | step_costs(int(small), quick, int(large), slow)
