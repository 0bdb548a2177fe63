"""The noise scale, tracked by a Kalman filter on its logarithm.

Dividing S by a G² that is often near zero gives wild values. The filter never divides: it asks by
how much each reading misses its belief, and that residual averages zero when the belief is right.
"""

import math
from typing import NamedTuple, Self

from noisebatch.control.base import State
from noisebatch.noise.reading import Reading

DRIFT = 3e-5  # the variance that log n is taken to gain between readings
DOUBT = 1.0  # the variance of log n at first, and the most that it can be
REACH = 100  # a batch cannot resolve a noise scale more than this many times its size
SMALLEST = 1e-3
OUTLIER = 6  # a residual counts as this many deviations at most
SURPRISE_MEMORY, SURPRISE_LIMIT = 0.85, 3.0
SCATTER_MEMORY, VARIANCE_MEMORY = 0.98, 0.7


def is_informative(reading: Reading) -> bool:
    return reading.is_finite and reading.example_variance > 0


def recent_variance(before: float, reading: Reading) -> float:
    """A moving geometric mean of S, which leaps along when the loss changes its scale."""
    now = reading.example_variance
    if not now / 30 < before < now * 30:
        return now
    return float(before**VARIANCE_MEMORY * now ** (1 - VARIANCE_MEMORY))


def residual(reading: Reading, variance: float, noise_scale: float) -> tuple[float, float]:
    """How far ‖ḡ‖² lies below what a noise scale predicts, as a part of that prediction.

    Also returns the slope of this residual against the error in log n.
    """
    expected = 1 / noise_scale + 1 / reading.batch_size
    miss = (reading.example_variance / noise_scale - reading.signal) / variance
    return miss / expected, 1 / (noise_scale * expected)


def clip(value: float, bound: float) -> float:
    return max(-bound, min(value, bound))


class NoiseTracker(NamedTuple):
    """A belief about the noise scale.

    Attributes:
        doubt: the variance of `log_scale`.
        scatter: the variance of the residuals, which depends on the model and is learnt.
        surprise: the recent residuals' mean, in deviations. A large one means that the noise scale
            has jumped, and raises `doubt`.
    """

    log_scale: float = 0.0
    doubt: float = DOUBT
    scatter: float = 0.3
    surprise: float = 0.0
    variance: float = 0.0

    @classmethod
    def within(cls, state: State) -> Self:
        return cls(*(state[name] for name in cls._fields))

    @property
    def noise_scale(self) -> float:
        """NaN while nothing is known."""
        return math.exp(self.log_scale) if self.variance else math.nan

    def update(self, reading: Reading) -> "NoiseTracker":
        if not is_informative(reading):
            return self
        scale = self.noise_scale if self.variance else min(reading.noise_scale, reading.batch_size)
        scale = max(scale, SMALLEST)
        variance = recent_variance(self.variance, reading)
        miss, slope = residual(reading, variance, scale)
        deviation = math.sqrt(self.scatter + slope**2 * self.doubt)
        miss = clip(miss, OUTLIER * deviation)

        surprise = SURPRISE_MEMORY * self.surprise + (1 - SURPRISE_MEMORY) * miss / deviation
        usual = math.sqrt((1 - SURPRISE_MEMORY) / (1 + SURPRISE_MEMORY))
        doubt = min(self.doubt + DRIFT, DOUBT)
        if abs(surprise) > SURPRISE_LIMIT * usual:
            doubt = min(3 * doubt, DOUBT)
        weight = doubt * slope / (slope**2 * doubt + self.scatter)
        scale *= math.exp(clip(weight * miss, 1))

        wobble = (miss - surprise * deviation) ** 2
        return NoiseTracker(
            math.log(min(max(scale, SMALLEST), REACH * reading.batch_size)),
            doubt * (1 - weight * slope),
            min(max(SCATTER_MEMORY * self.scatter + (1 - SCATTER_MEMORY) * wobble, 1e-3), 4),
            surprise,
            variance,
        )
