"""How much a run may spend, and how much it has spent."""

import math
import time
from dataclasses import asdict, dataclass, replace
from typing import Any

from noisebatch.errors import InputError

DEFAULT_STEPS, TUNING_EPOCHS = 300, 5.0
TABLE_STEPS, LONG_TABLE, TABLE_EPOCHS = 1000, 50_000, 10.0
LEAST_LEFT = 0.25
MANY_STEPS = 10_000  # a cautious guess, before any step has been timed


def default_limit(settings: dict[str, Any], population: int | None) -> dict[str, float]:
    """The budget of a run that names none."""
    if settings["data"]["name"] == "table":
        is_long = (population or 0) > LONG_TABLE
        return {"epochs": TABLE_EPOCHS} if is_long else {"steps": TABLE_STEPS}
    if settings["model"]["name"] == "timm" and population is not None:
        return {"steps": DEFAULT_STEPS, "epochs": TUNING_EPOCHS}
    return {"steps": DEFAULT_STEPS}


@dataclass(frozen=True)
class Spent:
    steps: int = 0
    samples: int = 0
    grad_evals: int = 0
    seconds: float = 0.0

    def plus(self, **amounts: Any) -> Spent:
        return replace(self, **{unit: getattr(self, unit) + more for unit, more in amounts.items()})


class Stopwatch:
    def __init__(self) -> None:
        self._since = time.perf_counter()

    def lap(self) -> float:
        """The seconds since the last lap."""
        before, self._since = self._since, time.perf_counter()
        return self._since - before


@dataclass(frozen=True)
class Budget:
    """Limits on the fields of `Spent`. The run ends at the first that it reaches.

    Attributes:
        least_steps: it does not end before these, whatever the limits.
    """

    limits: dict[str, float]
    least_steps: int = 0

    @classmethod
    def of(cls, settings: dict[str, float | None], population: int | None) -> Budget:
        limits = {unit: limit for unit, limit in settings.items() if limit is not None}
        if epochs := limits.pop("epochs", None):
            if population is None:
                raise InputError("budget.epochs: a stream has no known length; use budget.samples")
            samples = max(1, round(epochs * population))
            limits["samples"] = min(samples, limits.get("samples", math.inf))
        return cls(limits)

    @property
    def samples(self) -> int | None:
        return int(self.limits["samples"]) if "samples" in self.limits else None

    def progress(self, spent: Spent) -> float:
        """The part of the budget that is spent."""
        amounts = vars(spent)
        part = max(amounts[unit] / limit for unit, limit in self.limits.items())
        return float(min(1.0, part, spent.steps / self.least_steps if self.least_steps else 1))

    def part(self, share: float, least_steps: int, most_steps: int) -> Budget:
        limits = {unit: share * limit for unit, limit in self.limits.items()}
        return Budget(
            limits | {"steps": min(limits.get("steps", math.inf), most_steps)}, least_steps
        )

    def less_seconds(self, seconds: float) -> Budget:
        """What pilots leave of it, which is never less than `LEAST_LEFT`."""
        if (limit := self.limits.get("seconds")) is None:
            return self
        return Budget(self.limits | {"seconds": max(limit - seconds, LEAST_LEFT * limit)})

    def likely_steps(self, spent: Spent, batch_size: int, step_cost: float | None) -> float:
        """Like `steps_at`, with seconds turned into steps at the pace so far."""
        steps = self.steps_at(batch_size) or math.inf
        if (seconds := self.limits.get("seconds")) is None:
            return steps
        if not (spent.steps and spent.seconds):
            return min(steps, MANY_STEPS)
        mean, cost = spent.samples / spent.steps, step_cost or 0
        return min(
            steps, seconds * spent.steps / spent.seconds * (cost + mean) / (cost + batch_size)
        )

    def steps_at(self, batch_size: int) -> float | None:
        """How many plain steps of this size the budget allows; None if only time limits it."""
        costs = {"steps": 1, "samples": batch_size, "grad_evals": batch_size}
        return min((self.limits[u] / costs[u] for u in costs if u in self.limits), default=None)

    def describe(self, spent: Spent) -> str:
        amounts = asdict(spent)
        unit = max(self.limits, key=lambda unit: amounts[unit] / self.limits[unit])
        return f"{amounts[unit]:,.0f}/{self.limits[unit]:,.0f} {unit}"
