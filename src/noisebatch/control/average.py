"""The smoothed noise scale."""

from typing import NamedTuple

from noisebatch.noise.reading import Reading, noise_ratio


class NoiseAverage(NamedTuple):
    """Moving averages of S and G². They are averaged apart and unclamped, and only then divided.

    Both start at zero, and the bias that this gives them cancels in the ratio.
    """

    variance: float = 0.0
    signal: float = 0.0

    def update(self, reading: Reading, smoothing: float) -> "NoiseAverage":
        if not reading.is_finite:
            return self
        return NoiseAverage(
            smoothing * self.variance + (1 - smoothing) * reading.example_variance,
            smoothing * self.signal + (1 - smoothing) * reading.signal,
        )

    @property
    def noise_scale(self) -> float:
        """Infinite while noise dominates; NaN while nothing is known."""
        return noise_ratio(self.variance, self.signal)
