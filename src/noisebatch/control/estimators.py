"""Two ways to estimate the noise scale n = S / G² from readings whose G² is often negative."""

import math
from typing import Any, NamedTuple

from noisebatch.noise.reading import Reading, noise_ratio

# The filter's constants were tuned on the streams of benchmarks/tracking.py.
DRIFT = 3e-5  # the variance that log n is taken to gain between readings
CAUTION = 0.5  # x is taken to be at least this many of its own deviations
LARGEST_INVERSE = 1e3
OUTLIER = 6  # an innovation counts as this many deviations at most
JUMP_LIMIT, JUMP_FACTOR = 3.0, 3  # a mean innovation of so many deviations multiplies P by this
INNOVATION_MEMORY, RESIDUAL_MEMORY, VARIANCE_MEMORY = 0.85, 0.98, 0.7


class MovingAverages(NamedTuple):
    """Averages S and G² apart and unclamped, and only then divides.

    Both start at zero, and the bias that this gives them cancels in the ratio.
    """

    smoothing: float
    mean_variance: float = 0.0
    mean_signal: float = 0.0

    @property
    def noise_scale(self) -> float:
        """Infinite while noise dominates; NaN while nothing is known."""
        return noise_ratio(self.mean_variance, self.mean_signal)

    def update(self, reading: Reading) -> MovingAverages:
        if not reading.is_finite:
            return self
        kept = self.smoothing
        return self._replace(
            mean_variance=kept * self.mean_variance + (1 - kept) * reading.example_variance,
            mean_signal=kept * self.mean_signal + (1 - kept) * reading.signal,
        )


class KalmanFilter(NamedTuple):
    """Tracks x = 1 / n, in which G² is linear.

    The innovation G² / S − x averages zero when x is right, however noisy the readings are, and
    needs no division by G².

    Attributes:
        inverse: x. It may dip below zero while noise dominates.
        state_variance: P, the variance of x.
        residual_variance: R over (x + 1/B)². It depends on the model, and is learnt.
        mean_innovation: in deviations. A large one means that n has jumped, and raises P.
        recent_variance: the S that readings are divided by.
    """

    inverse: float = 0.0
    state_variance: float = 0.0
    residual_variance: float = 0.3
    mean_innovation: float = 0.0
    recent_variance: float = 0.0

    @property
    def noise_scale(self) -> float:
        """NaN while nothing is known, and never infinite."""
        if not self.state_variance:
            return math.nan
        return 1 / max(self.inverse, CAUTION * math.sqrt(self.state_variance))

    def update(self, reading: Reading) -> KalmanFilter:
        if not is_informative(reading):
            return self
        variance, sampling = recent_variance(self.recent_variance, reading), 1 / reading.batch_size
        if not self.state_variance:
            first = min(max(reading.signal / variance, sampling), LARGEST_INVERSE)
            return KalmanFilter(first, (first + sampling) ** 2, recent_variance=variance)
        level = 1 / self.noise_scale + sampling
        P, R = self.state_variance, self.residual_variance * level**2
        deviation = math.sqrt(R + P)
        innovation = clip(excess_signal(reading, variance, self.inverse), OUTLIER * deviation)

        kept = INNOVATION_MEMORY
        mean = kept * self.mean_innovation + (1 - kept) * innovation / deviation
        P += DRIFT / self.noise_scale**2
        if abs(mean) > JUMP_LIMIT * math.sqrt((1 - kept) / (1 + kept)):
            P *= JUMP_FACTOR
        P = min(P, level**2)
        K = P / (P + R)

        residual = ((innovation - mean * deviation) / level) ** 2
        residual = RESIDUAL_MEMORY * self.residual_variance + (1 - RESIDUAL_MEMORY) * residual
        inverse = min(max(self.inverse + K * innovation, -math.sqrt(P)), LARGEST_INVERSE)
        return KalmanFilter(inverse, P * (1 - K), min(max(residual, 1e-3), 4), mean, variance)


Estimate = MovingAverages | KalmanFilter


def restored(start: Estimate, saved: dict[str, float]) -> Estimate:
    """`start` with its saved numbers. Those of another estimator are passed over."""
    state: Any = {name: saved.get(name, default) for name, default in start._field_defaults.items()}
    return start._replace(**state)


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
