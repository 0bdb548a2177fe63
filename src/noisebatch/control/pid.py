"""The default controller's target, reached by a feedback loop."""

import math
from dataclasses import dataclass

from noisebatch.control.base import Observation, ProportionalController, State
from noisebatch.control.estimators import clip, excess_signal, is_informative, recent_variance
from noisebatch.errors import NOT_NEGATIVE, POSITIVE

# These and the gains were tuned on the streams of benchmarks/tracking.py.
LARGEST_MISS = 3.0
LARGE_ERROR, LARGEST_BOOST = 0.22, 14
LARGEST_CHANGE = 0.5  # of the logarithm of the size, in one step


@dataclass(frozen=True, kw_only=True)
class PIDController(ProportionalController):
    """Δ log size = kp Δe + ki e + kd Δ²e.

    The error e is the smoothed residual of the noise scale for which the size would be right. The
    integral is the size itself, so it cannot wind up beyond the bounds. The gains are low, and rise
    steeply for an error that noise would rarely give.
    """

    kp: float = 0.02
    ki: float = 0.028
    kd: float = 0.005

    def __post_init__(self) -> None:
        super().__post_init__()
        NOT_NEGATIVE.check(kp=self.kp, kd=self.kd)
        POSITIVE.check(ki=self.ki)

    def start(self) -> State:
        return super().start() | {"variance": 0.0, "error": 0.0, "trend": 0.0}

    def update(self, state: State, seen: Observation) -> State:
        if (reading := seen.reading) is None or not is_informative(reading):
            return state
        variance = recent_variance(state["variance"], reading)
        inverse = self.multiple / state["size"]
        miss = -excess_signal(reading, variance, inverse) / (inverse + 1 / reading.batch_size)
        trend = (1 - self.smoothing) * (clip(miss, LARGEST_MISS) - state["error"])
        error = state["error"] + trend
        change = self.kp * trend + self.ki * error + self.kd * (trend - state["trend"])
        if miss * error > 0:  # the boost ends once the size has crossed its target
            change *= min(1 + (min(abs(error), abs(miss)) / LARGE_ERROR) ** 4, LARGEST_BOOST)
        size = self.clamp(state["size"] * math.exp(clip(change, LARGEST_CHANGE)))
        return {"size": size, "variance": variance, "error": error, "trend": trend}
