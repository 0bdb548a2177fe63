"""The noise scale, tracked by a Kalman filter on its inverse.

Dividing S by a G² that is often near zero gives wild values. But G² is linear in x = 1 / n: the
residual G² − x S averages zero when x is right, however noisy the readings are.
"""

import math
from typing import NamedTuple, Self

from noisebatch.control.base import State
from noisebatch.noise.reading import Reading

DRIFT = 3e-5  # the variance that log n is taken to gain between readings
CAUTION = 0.5  # x is taken to be at least this many of its own deviations
LARGEST_INVERSE = 1e3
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


def excess_signal(reading: Reading, variance: float, inverse: float) -> float:
    """How far G² / S lies above `inverse`. Its deviation is proportional to `inverse` + 1/B."""
    return (reading.signal - inverse * reading.example_variance) / variance


def clip(value: float, bound: float) -> float:
    return max(-bound, min(value, bound))


class NoiseTracker(NamedTuple):
    """A belief about the noise scale.

    Attributes:
        inverse: x. It may dip below zero while noise dominates.
        doubt: the variance of x.
        scatter: the relative variance of the residuals, which depends on the model and is learnt.
        surprise: the recent residuals' mean, in deviations. A large one means that the noise scale
            has jumped, and raises `doubt`.
    """

    inverse: float = 0.0
    doubt: float = 0.0
    scatter: float = 0.3
    surprise: float = 0.0
    variance: float = 0.0

    @classmethod
    def within(cls, state: State) -> Self:
        return cls(*(state[name] for name in cls._fields))

    @property
    def noise_scale(self) -> float:
        """NaN while nothing is known."""
        return 1 / max(self.inverse, CAUTION * math.sqrt(self.doubt)) if self.doubt else math.nan

    def update(self, reading: Reading) -> "NoiseTracker":
        if not is_informative(reading):
            return self
        variance, sampling = recent_variance(self.variance, reading), 1 / reading.batch_size
        if not self.doubt:
            first = min(max(reading.signal / variance, sampling), LARGEST_INVERSE)
            return self._replace(inverse=first, doubt=(first + sampling) ** 2, variance=variance)
        level = 1 / self.noise_scale + sampling
        noise = self.scatter * level**2
        deviation = math.sqrt(noise + self.doubt)
        miss = clip(excess_signal(reading, variance, self.inverse), OUTLIER * deviation)

        surprise = SURPRISE_MEMORY * self.surprise + (1 - SURPRISE_MEMORY) * miss / deviation
        usual = math.sqrt((1 - SURPRISE_MEMORY) / (1 + SURPRISE_MEMORY))
        doubt = self.doubt + DRIFT / self.noise_scale**2
        if abs(surprise) > SURPRISE_LIMIT * usual:
            doubt *= 3
        doubt = min(doubt, level**2)
        weight = doubt / (doubt + noise)

        wobble = ((miss - surprise * deviation) / level) ** 2
        return NoiseTracker(
            min(max(self.inverse + weight * miss, -math.sqrt(doubt)), LARGEST_INVERSE),
            doubt * (1 - weight),
            min(max(SCATTER_MEMORY * self.scatter + (1 - SCATTER_MEMORY) * wobble, 1e-3), 4),
            surprise,
            variance,
        )
