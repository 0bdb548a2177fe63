"""The controller with no C."""

import math
from dataclasses import dataclass

from noisebatch.control.base import BoundedController, Observation, State
from noisebatch.control.coupling import ADAM_FACTOR
from noisebatch.control.estimators import clip
from noisebatch.errors import POSITIVE, one_of

# These were chosen on the benchmark's mlp and cnn tasks. They are parts of the noise
# scale: the largest batch that keeps the accuracy, and the batch at which a step does half of what
# a noiseless one would.
SAFE_FRACTION, CRITICAL_FRACTION = 0.25, 0.5
LARGEST_CHANGE = 0.02  # of the logarithm of the size, in one step
TRIAL_STEPS, TRIAL_RATIO = 12, 8
FEWEST_STEPS = 300  # no batch should leave a run fewer, however noisy its gradients
LARGEST_COST = 16  # times the larger trial batch; timings cannot resolve more


def best_batch(noise_scale: float, step_cost: float | None, normalized: bool = False) -> float:
    """The batch for the most progress a second or, without a cost, for the fewest steps.

    With a critical batch c, a batch B makes progress B / (B + c) in a time of step_cost + B.
    """
    if normalized:
        noise_scale *= ADAM_FACTOR
    if step_cost is None:
        return SAFE_FRACTION * noise_scale
    return math.sqrt(CRITICAL_FRACTION * noise_scale * step_cost)


def step_costs(small: int, small_seconds: float, large: int, seconds: float) -> dict[str, float]:
    """What a step and an example cost, from the times of two batches."""
    example = max(seconds - small_seconds, 0) / max(large - small, 1)
    step = max(small_seconds - small * example, 0)
    ratio = min(step / example if example else math.inf, LARGEST_COST * large)
    return {
        "step_cost": max(round(ratio), 1),
        "seconds_per_step": step,
        "seconds_per_example": example,
    }


@dataclass(frozen=True, kw_only=True)
class AutoController(BoundedController):
    """Moves towards `best_batch`: by 10% a step at most to begin with, and soon by 2%.

    For the goal `time`, the first steps take turns between two sizes and are timed. They are taken
    even if `step_cost` is given, so that a rerun with the measured one is exact.

    Attributes:
        goal: `time` or `steps`.
        step_cost: a step's fixed time over the time for one example; None to measure it.
    """

    max_batch: int = 4096
    coupling: str = "noise"
    goal: str = "time"
    step_cost: float | None = None

    measure_every = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("time", "steps").check(goal=self.goal)
        if self.step_cost is not None:
            POSITIVE.check(step_cost=self.step_cost)

    def start(self) -> State:
        trials = TRIAL_STEPS if self.goal == "time" else 0
        times = {"trials_left": trials, "small_seconds": math.inf, "large_seconds": math.inf}
        return super().start() | times | {"moves": 0}

    def is_timing(self, state: State) -> bool:
        return state["trials_left"] > 0

    def update(self, state: State, seen: Observation) -> State:
        if left := state["trials_left"]:
            # The fastest trial is the one that nothing else disturbed.
            key = "large_seconds" if left % 2 else "small_seconds"
            return state | {key: min(state[key], seen.seconds), "trials_left": left - 1}
        if math.isnan(seen.noise_scale):
            return state
        cost = self.costs(state).get("step_cost")
        target = best_batch(seen.noise_scale, cost, seen.normalized)
        if cost is None:
            # Once SGD stalls, the noise scale falls with the batch, and would drag it ever lower.
            target = max(target, self.batch_size)
        limit = max(LARGEST_CHANGE, 1 / (state["moves"] + 10))  # a short run must get there too
        size = state["size"] * math.exp(clip(math.log(target / state["size"]), limit))
        return state | {"size": self.clamp(size), "moves": state["moves"] + 1}

    def size(self, state: State) -> int:
        if self.is_timing(state):
            return self._trial_sizes[int(state["trials_left"]) % 2]
        return super().size(state)

    def costs(self, state: State) -> dict[str, float]:
        if self.goal != "time" or self.is_timing(state):
            return {}
        small, large = self._trial_sizes
        costs = step_costs(small, state["small_seconds"], large, state["large_seconds"])
        return costs | ({"step_cost": self.step_cost} if self.step_cost else {})

    @property
    def _trial_sizes(self) -> tuple[int, int]:
        large = self.clamp(TRIAL_RATIO * self.batch_size)
        return int(max(self.clamp(large // TRIAL_RATIO), min(2, large))), int(large)
