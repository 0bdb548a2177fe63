"""The search for a learning rate among pilots: short runs, each with the whole schedule in it."""

import math
from collections.abc import Callable
from typing import NamedTuple

from noisebatch.errors import Diverged

PILOT_SHARE = 0.06  # of the run's budget
FACTOR = 3.0  # between neighbouring rates
MOST_PILOTS = 6  # that run to their end
MOST_ATTEMPTS = 24
# For steps like Adam's: a whole run's best rate over a pilot's. A longer run wants a lower one, but
# a pilot of a few steps has no room to warm up, and so prefers one that is too low.
LONG_RUN, AFTER_FEWEST_STEPS, STEPS_TO_WARM_UP = 0.6, 2.0, 20
LEAST_STEPS, MOST_STEPS = 8, 2000  # in a pilot


class Search(NamedTuple):
    """The pilots' best rate, and each one's loss by its rate, which is infinite if it blew up."""

    best: float
    losses: dict[float, float]

    def for_whole_run(self, pilot_steps: int, normalized: bool) -> float:
        """SGD's rate is bound by stability, in a run as in a pilot."""
        short = max(STEPS_TO_WARM_UP - pilot_steps, 0) / (STEPS_TO_WARM_UP - LEAST_STEPS)
        factor = LONG_RUN + (AFTER_FEWEST_STEPS - LONG_RUN) * short if normalized else 1
        return float(f"{factor * self.best:.2g}")


def examples_to_judge(trained: int) -> int:
    """How many held-out examples a pilot is worth."""
    return min(max(trained // 2, 128), 4096)


def loss_unit(first: float) -> float:
    """The size against which a rise counts. A trained model's first loss may be nearly zero."""
    return max(abs(first), 1)


def has_blown_up(loss: float, first: float) -> bool:
    """Whether a pilot is not worth finishing."""
    return not loss <= first + 100 * loss_unit(first)


def search_rate(
    loss_at: Callable[[float], float], start: float, on_pilot: Callable[[], object] = lambda: None
) -> Search:
    """Walk downhill from `start` until the best rate has a worse one on both sides."""
    losses: dict[int, float] = {}
    pending: int | None = 0
    while pending is not None and len(losses) < MOST_ATTEMPTS:
        loss = loss_at(start * FACTOR**pending)
        losses[pending] = loss if math.isfinite(loss) else math.inf
        pending = _next_level(losses)
        on_pilot()
    best = min(losses, key=lambda level: (losses[level], level))
    if math.isinf(losses[best]):
        raise Diverged("every pilot blew up, down to the smallest rate; check the data and loss")
    rate = start * FACTOR ** (best + _offset(losses, best))
    return Search(rate, {start * FACTOR**k: losses[k] for k in sorted(losses)})


def _next_level(losses: dict[int, float]) -> int | None:
    finished = [level for level, loss in losses.items() if math.isfinite(loss)]
    if not finished:
        return min(losses) - 2
    if len(finished) >= MOST_PILOTS:
        return None
    best = min(finished, key=lambda level: (losses[level], level))
    return next((level for level in (best - 1, best + 1) if level not in losses), None)


def _offset(losses: dict[int, float], best: int) -> float:
    """Where a parabola through the best level and its neighbours is lowest."""
    if not {best - 1, best + 1} <= losses.keys():
        return 0.0
    below, above = (losses[best + side] - losses[best] for side in (-1, 1))
    if math.isinf(below + above):
        return -0.5  # keep away from the edge
    return (below - above) / (below + above) / 2 if below + above else 0.0
