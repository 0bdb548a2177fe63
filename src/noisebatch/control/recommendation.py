"""An answer to "what batch should I use?"."""

import math
from collections import Counter
from typing import NamedTuple

from noisebatch.control.auto import best_batch
from noisebatch.control.base import Job
from noisebatch.control.coupling import rate_gain

BINS_PER_DOUBLING = 4
FEWEST_READINGS = 10
SMALLEST_BATCH = 8


class Recommendation(NamedTuple):
    """A fixed batch, the range in which others do about as well, and the peak rate for `batch`."""

    batch: int
    low: int
    high: int
    lr: float | None

    def __str__(self) -> str:
        return self.describe(is_carried=True)

    def describe(self, is_carried: bool) -> str:
        """`is_carried`: the rate is only the user's own, scaled to the batch."""
        rate = "" if self.lr is None else f" with lr {self.lr:g}"
        rate += " (yours, scaled and not tested)" if rate and is_carried else ""
        return f"batch {self.batch}{rate}; {self.low} to {self.high} should do about as well"


class NoiseHistory:
    """How many examples were trained on at each noise scale."""

    def __init__(self, examples: dict[int, int] | None = None, readings: int = 0) -> None:
        self.examples, self.readings = Counter(examples), readings

    def add(self, noise_scale: float, examples: int) -> None:
        if math.isinf(noise_scale):  # noise dominates, so it counts as all the examples read
            noise_scale = self.examples.total() + examples
        if noise_scale > 0:
            self.examples[round(BINS_PER_DOUBLING * math.log2(noise_scale))] += examples
            self.readings += 1

    @property
    def mean_batch(self) -> float:
        return self.examples.total() / max(self.readings, 1)

    @property
    def median(self) -> float:
        """NaN while there are too few readings."""
        left = self.examples.total() / 2
        for level in sorted(self.examples) if self.readings >= FEWEST_READINGS else ():
            if (left := left - self.examples[level]) <= 0:
                return float(2 ** (level / BINS_PER_DOUBLING))
        return math.nan


def round_batch(size: float) -> int:
    """To 8, 12, 16, 24, 32, 48 and so on."""
    size = max(size, SMALLEST_BATCH)
    grain: int = 2 ** (math.floor(math.log2(size)) - 1)
    return grain * round(size / grain)


def recommend(noise_scale: float, step_cost: float | None, job: Job) -> Recommendation | None:
    """The batch for a noise scale, with the job's rate carried over to it."""
    if math.isnan(noise_scale):
        return None
    batch = round_batch(best_batch(noise_scale, step_cost, job.normalized))
    batch, high = (min(size, job.population or size) for size in (batch, 2 * batch))
    rate = job.rate
    if rate and job.batch:
        rate *= rate_gain("noise", job.batch, batch, noise_scale, job.normalized)
    return Recommendation(batch, math.ceil(batch / 2), high, rate and float(f"{rate:.2g}"))
