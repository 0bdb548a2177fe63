"""Learning-rate schedules. They follow the budget's progress, not a count of steps."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from noisebatch.errors import InputError
from noisebatch.theory.step_sizes import convex_sgd_rate, strongly_convex_sgd_rate
from noisebatch.training.rates.convex import ConvexProblem


class ScheduleInput(NamedTuple):
    """One step of a run.

    Attributes:
        rate: the optimizer's own, before any schedule.
        planned_steps: how many steps the budget allows at this batch size, if that is known.
        problem: None unless the model is linear.
    """

    rate: float
    progress: float
    step: int
    batch: int
    planned_steps: float | None
    problem: ConvexProblem | None


@dataclass(frozen=True)
class Constant:
    """A linear rise over the first `warmup` of the budget, then the optimizer's rate."""

    warmup: float = 0.0

    def __call__(self, now: ScheduleInput) -> float:
        if now.progress < self.warmup:
            return now.rate * now.progress / self.warmup
        return now.rate * self.after_warmup((now.progress - self.warmup) / (1 - self.warmup))

    def after_warmup(self, progress: float) -> float:
        return 1.0


@dataclass(frozen=True)
class Linear(Constant):
    final: float = 0.0

    def after_warmup(self, progress: float) -> float:
        return self.final + (1 - self.final) * (1 - progress)


@dataclass(frozen=True)
class Cosine(Linear):
    def after_warmup(self, progress: float) -> float:
        return super().after_warmup((1 - math.cos(math.pi * progress)) / 2)


@dataclass(frozen=True)
class Convex:
    """η = R / sqrt(T (G² + σ²/B)), with σ² the variance of one example's gradient.

    A linear model supplies what is left out. Wherever its loss is below the starting one, f₀,
    G² ≤ 2 L_f f₀ and σ² ≤ 2 L_max f₀.
    """

    radius: float | None = None
    gradient_bound: float | None = None
    variance: float | None = None

    def __call__(self, now: ScheduleInput) -> float:
        if now.planned_steps is None:
            raise InputError("schedule=convex must know the run's length; do not budget by seconds")
        radius, bound, variance = self.radius, self.gradient_bound, self.variance
        if (problem := now.problem) is not None:
            radius = radius or problem.radius
            bound = bound or math.sqrt(2 * problem.smoothness.whole * problem.start_loss)
            if variance is None:
                variance = 2 * problem.smoothness.worst * problem.start_loss
        return convex_sgd_rate(
            _known(radius, "radius"),
            _known(bound, "gradient_bound"),
            _known(variance, "variance") / now.batch,
            math.ceil(now.planned_steps),
        )


@dataclass(frozen=True)
class StronglyConvex:
    """η_t = min(1 / 2L, 2 / (μ (t + 1))). A linear model supplies L(B), and `penalty.l2` is μ."""

    smoothness: float | None = None
    convexity: float | None = None

    def __call__(self, now: ScheduleInput) -> float:
        smoothness, convexity = self.smoothness, self.convexity
        if now.problem is not None:
            smoothness = smoothness or now.problem.smoothness.at(now.batch)
            convexity = convexity or now.problem.smoothness.convexity or None
        return strongly_convex_sgd_rate(
            _known(smoothness, "smoothness"), _known(convexity, "convexity"), now.step
        )


def _known(value: float | None, key: str) -> float:
    if value is None:
        raise InputError(
            f"schedule.{key} must be set: it follows from the data only for model=linear with "
            "penalty.l2"
        )
    return value
