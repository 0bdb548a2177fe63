"""Each step's learning rate."""

from collections.abc import Callable
from dataclasses import dataclass

from noisebatch.optim.base import GradientOptimizer
from noisebatch.training.budget import Budget, Spent
from noisebatch.training.rates.convex import ConvexProblem
from noisebatch.training.rates.schedules import ScheduleInput


@dataclass(frozen=True)
class Rate:
    """The schedule, applied to `lr` times the decider's gain.

    Where `lr` is None, it is applied to the rate that the data allows for the batch.
    """

    lr: float | None
    schedule: Callable[[ScheduleInput], float]
    budget: Budget
    optimizer: GradientOptimizer
    problem: ConvexProblem | None
    smallest_batch: int

    def __call__(self, spent: Spent, batch: int, gain: float = 1.0, cut: float = 1.0) -> float:
        if self.lr is not None:
            rate = self.lr * gain
        else:
            assert self.problem is not None
            smoothness = self.problem.smoothness
            rate = self.optimizer.safe_rate(smoothness, batch, self.smallest_batch)
        # Read half a step on, so that neither the first nor the last step has a rate of 0.
        half = round(batch * cut) / 2
        progress = self.budget.progress(spent.plus(steps=0.5, samples=half, grad_evals=half))
        planned = self.budget.steps_at(batch)
        now = ScheduleInput(rate, progress, spent.steps, batch, planned, self.problem)
        # A batch that was cut short gives its examples no more weight than the others.
        return self.schedule(now) * cut
