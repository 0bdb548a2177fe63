"""Keeps a loop's schedule on time when a turn stands for several batches."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from noisebatch.tensors.private import steps_taken


class Schedules:
    """A scheduler that the loop steps in turn after turn is stepped for each joined batch too."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._schedulers: Sequence[Any] = []
        self._idle: set[Any] = set()  # in the latest turn
        self._latest: tuple[list[int], list[float]] | None = None

    def use(self, schedulers: Sequence[Any]) -> None:
        self._schedulers = schedulers

    def begin_epoch(self) -> None:
        self._latest = None

    def begin_turn(self) -> str:
        """Returns the sign, if any, of a schedule that joined batches would leave behind."""
        groups, earlier = self._optimizer.param_groups, self._latest
        self._latest = counts, rates = self._counts(), [float(g.get("lr") or 0) for g in groups]
        if not self._schedulers and any("initial_lr" in group for group in groups):
            return "the optimizer has a scheduler"
        is_by_hand = earlier is not None and earlier[0] == counts and earlier[1] != rates
        return "the rate changes within an epoch" if is_by_hand else ""

    def end_turn(self, joined: int) -> None:
        if self._latest is None:  # another pass over the loader has begun
            return
        counts = zip(self._schedulers, self._latest[0], self._counts(), strict=False)
        idle = {scheduler for scheduler, before, after in counts if before == after}
        for scheduler in self._schedulers:
            is_plateau = isinstance(_innermost(scheduler), ReduceLROnPlateau)
            for _ in range(0 if is_plateau or scheduler in idle | self._idle else joined - 1):
                scheduler.step()
        self._idle = idle

    def _counts(self) -> list[int]:
        return [steps_taken(_innermost(each)) for each in self._schedulers]


def _innermost(scheduler: Any) -> Any:
    """From within Accelerate's wrapper."""
    return getattr(scheduler, "scheduler", scheduler)
