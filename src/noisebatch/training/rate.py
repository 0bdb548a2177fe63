"""Each step's learning rate."""

from collections.abc import Callable
from dataclasses import dataclass

from noisebatch.optim.base import FirstHalf
from noisebatch.training.budget import Budget, Spent
from noisebatch.training.convex import ConvexProblem
from noisebatch.training.schedules import Moment


@dataclass
class Rate:
    """The schedule, applied to `lr` times the batch's `gain`.

    Where `lr` is None, it is applied to the rate that the data allows for the batch.
    """

    lr: float | None
    schedule: Callable[[Moment], float]
    budget: Budget
    optimizer: FirstHalf
    problem: ConvexProblem | None
    smallest_batch: int
    gain: Callable[[int], float] = lambda batch: 1.0

    def __call__(self, spent: Spent, batch: int, cut: float = 1.0) -> float:
        if self.lr is not None:
            rate = self.lr * self.gain(batch)
        else:
            assert self.problem is not None
            smoothness = self.problem.smoothness
            rate = self.optimizer.safe_rate(smoothness, batch, self.smallest_batch)
        share = self.budget.share(spent.half_a_step_on(round(batch * cut)))
        planned = self.budget.steps_at(batch)
        now = Moment(rate, share, spent.steps, batch, planned, self.problem)
        # A batch that was cut short gives its examples no more weight than the others.
        return self.schedule(now) * cut
