"""Each step's learning rate."""

from collections.abc import Callable
from dataclasses import dataclass

from noisebatch.optim.base import GradientOptimizer
from noisebatch.training.budget import Budget, Spent
from noisebatch.training.rates.convex import ConvexProblem
from noisebatch.training.rates.recipe import Length, budget_decay, budget_rate
from noisebatch.training.rates.schedules import ScheduleInput


@dataclass(frozen=True)
class Rate:
    """The schedule, applied to a peak rate.

    Attributes:
        lr: the peak, before the decider's gain. `budget` follows the number of steps, and None
            is the rate that the data allows for the batch.
        factor: below 1 once the run has backed off.
        decays_by_budget: the weight decay follows the number of steps too.
    """

    lr: float | str | None
    schedule: Callable[[ScheduleInput], float]
    budget: Budget
    optimizer: GradientOptimizer
    problem: ConvexProblem | None
    smallest_batch: int
    population: int | None = None
    decays_by_budget: bool = False
    factor: float = 1.0

    def peak(self, spent: Spent, batch: int, gain: float, step_cost: float | None) -> float:
        if self.lr is None:
            assert self.problem is not None
            return self.optimizer.safe_rate(self.problem.smoothness, batch, self.smallest_batch)
        if isinstance(self.lr, str):
            return self.factor * budget_rate(self._length(spent, batch, step_cost))
        return self.factor * self.lr * gain

    def apply(
        self,
        spent: Spent,
        batch: int,
        gain: float = 1.0,
        cut: float = 1.0,
        step_cost: float | None = None,
    ) -> float:
        """Set the optimizer's rate for the next step, and return it."""
        peak = self.peak(spent, batch, gain, step_cost)
        # Read half a step on, so that neither the first nor the last step has a rate of 0.
        half = round(batch * cut) / 2
        progress = self.budget.progress(spent.plus(steps=0.5, samples=half, grad_evals=half))
        planned = self.budget.steps_at(batch)
        now = ScheduleInput(peak, progress, spent.steps, batch, planned, self.problem)
        # A batch that was cut short gives its examples no more weight than the others.
        self.optimizer.set_rate(rate := self.schedule(now) * cut)
        if self.decays_by_budget:
            length = self._length(spent, batch, step_cost)
            self.optimizer.set_weight_decay(budget_decay(length, peak / self.factor))
        return rate

    def _length(self, spent: Spent, batch: int, step_cost: float | None) -> Length:
        steps = self.budget.likely_steps(spent, batch, step_cost)
        return Length(steps, steps * batch / self.population if self.population else 0)
