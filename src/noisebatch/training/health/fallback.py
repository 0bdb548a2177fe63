"""Where the run chose its own rate: the way back from a loss that blows up."""

import logging
import math
from typing import Any

from noisebatch.control.rate_search import loss_unit
from noisebatch.errors import Diverged
from noisebatch.training.learner import Learner
from noisebatch.training.model.best import copy_of_weights
from noisebatch.training.model.weights import Weights

log = logging.getLogger("noisebatch")
MOST_RETURNS = 6
HIGH, HIGH_STEPS = 3, 3  # a loss this many first losses above the first, so many times in a row


class Fallback:
    """Goes back to the weights of the last sound checkpoint, at half the rate.

    Attributes:
        returns: the steps at which it did.
    """

    def __init__(self, learner: Learner, is_allowed: bool) -> None:
        self._learner, self._is_allowed = learner, is_allowed
        self._weights: Weights | None = None
        self.returns: list[int] = []
        self._high_steps = 0

    @property
    def is_high(self) -> bool:
        """Whether the latest loss is one that the run may yet go back on."""
        return self._can_return and self._high_steps > 0

    def keep(self) -> None:
        if self._is_allowed and not self._high_steps:
            self._weights = copy_of_weights(self._learner)

    def check(self, step: int, loss: float, first: float | None) -> None:
        if self.returns and step <= self.returns[-1]:  # on a GPU, losses arrive a step late
            return
        if self.returns and step == self.returns[-1] + 1:
            self._high_steps = 0
        is_high = first is not None and loss > first + HIGH * loss_unit(first)
        self._high_steps = self._high_steps + 1 if is_high else 0
        if not math.isfinite(loss):
            self.recover(f"the loss is {loss} at step {step}")
        elif self._high_steps >= HIGH_STEPS and self._can_return:
            self.recover(f"the loss is {loss:.3g} at step {step}")

    def recover(self, problem: str) -> None:
        if self._weights is None or not self._can_return:
            raise Diverged(problem)
        learner = self._learner
        learner.start_again_from(self._weights)
        learner.halve_rate()
        self.returns, self._high_steps = [*self.returns, learner.spent.steps], 1
        if learner.data.ranks.leads:
            log.warning("%s; going on from earlier weights at half the rate", problem)

    @property
    def _can_return(self) -> bool:
        return self._is_allowed and len(self.returns) < MOST_RETURNS

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self._weights, "returns": self.returns, "high": self._high_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._weights, self.returns = state["weights"], state["returns"]
        self._high_steps = state["high"]
