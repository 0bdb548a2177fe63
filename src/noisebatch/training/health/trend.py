"""The course of a run's losses."""

import math
from dataclasses import dataclass, field

from noisebatch.control.rate_search import loss_unit

PARTS = 10  # of the budget
FEWEST_STEPS = 5  # in a part that is to be judged
GIVEN_BACK, LEAST_WON, STANDARD_ERRORS = 0.4, 0.25, 4.0
OVERFIT, OVERFIT_OF_FIRST = 0.1, 0.02  # of the lowest validation loss, and of the first loss


@dataclass
class Trend:
    """Training and validation losses, kept in few numbers.

    Attributes:
        sums: for each tenth of the budget, its steps, and the sums of their losses and squares.
    """

    sums: list[list[float]] = field(default_factory=lambda: [[0, 0, 0] for _ in range(PARTS)])
    lowest_validation: float = math.inf
    last_validation: float = math.inf

    def add(self, progress: float, loss: float) -> None:
        part = self.sums[min(int(progress * PARTS), PARTS - 1)]
        part[:] = part[0] + 1, part[1] + loss, part[2] + loss * loss

    def add_validation(self, loss: float) -> None:
        self.lowest_validation, self.last_validation = min(self.lowest_validation, loss), loss

    def collapse(self, first_loss: float) -> tuple[float, float] | None:
        """The lowest training loss and the last, if the run gave back much of what it had won."""
        parts = [_mean_and_error(*part) for part in self.sums if part[0] >= FEWEST_STEPS]
        if not parts:
            return None
        (lowest, own_error), (last, error) = min(parts), parts[-1]
        won = max(max(first_loss, parts[0][0]) - lowest, LEAST_WON * loss_unit(first_loss))
        is_sure = last - lowest > STANDARD_ERRORS * math.hypot(own_error, error)
        return (lowest, last) if is_sure and last - lowest > GIVEN_BACK * won else None

    def overfits(self, first_loss: float) -> bool:
        margin = max(OVERFIT * abs(self.lowest_validation), OVERFIT_OF_FIRST * abs(first_loss))
        return self.last_validation > self.lowest_validation + margin


def _mean_and_error(steps: float, total: float, squares: float) -> tuple[float, float]:
    mean = total / steps
    return mean, math.sqrt(max(squares / steps - mean * mean, 0) / (steps - 1))
