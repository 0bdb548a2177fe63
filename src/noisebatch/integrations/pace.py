"""How often a monitor measures, so that it costs a small part of the job."""

import math
import statistics
from collections import deque
from collections.abc import Callable
from typing import Any

BUDGET = 0.02  # of the time that the steps would take unmeasured
# Every step is measured for at least this long, so that even a short job gets a recommendation.
FIRST_READINGS, FIRST_SECONDS = 10, 0.25
FIRST_GAP = 4
LONGEST_GAP = 500

Span = tuple[Any, Any]  # two moments, whose difference is in seconds


class Pace:
    """Times measured and unmeasured steps, and leaves out as many as the difference calls for.

    Only moments from before the latest reading are subtracted, since a GPU has passed those.
    """

    def __init__(self) -> None:
        self._readings, self._gap, self._measured_seconds = 0, 0, 0.0
        self._measured, self._plain = deque[Span](maxlen=5), deque[Span](maxlen=15)
        self._since: Any = None

    @property
    def measuring(self) -> bool:
        return self._gap == 0

    def end_step(self, now: Any, largest: Callable[[float], float] = float) -> None:
        """With several ranks, `largest` must turn each one's number into the largest of them."""
        span, self._since = (now if self._since is None else self._since, now), now
        if not self.measuring:
            self._plain.append(span)
            self._gap -= 1
            return
        self._readings += 1
        if self._readings > 1:
            self._measured_seconds += _seconds(self._measured[-1])
        if self._readings >= FIRST_READINGS:
            self._gap = round(largest(self._affordable_gap()))
        self._measured.append(span)

    def _affordable_gap(self) -> int:
        if not self._plain:
            return FIRST_GAP if self._measured_seconds >= FIRST_SECONDS else 0
        plain = max(statistics.median(map(_seconds, self._plain)), 1e-9)
        extra = statistics.median(map(_seconds, self._measured)) / plain - 1
        # At least one step is left out, to keep the comparison fresh.
        return min(max(math.ceil(extra / BUDGET), 1), LONGEST_GAP)


def _seconds(span: Span) -> float:
    start, end = span
    return float(end - start)
