"""How often a monitor measures, so that it costs a small part of the job."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable

BUDGET = 0.02  # of the time that the steps would take unmeasured
# Every step is measured for at least this long, so that even a short job gets a recommendation.
FIRST_READINGS, FIRST_SECONDS = 10, 0.25
FIRST_GAP = 4
LONGEST_GAP = 500


class Pace:
    """Times measured and unmeasured steps, and leaves out as many as the difference calls for."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._readings, self._gap = clock, 0, 0
        self._measured, self._plain = deque[float](maxlen=5), deque[float](maxlen=15)
        self._seconds = self._measured_seconds = 0.0
        self._since: float | None = None

    @property
    def measuring(self) -> bool:
        return self._gap == 0

    def resume(self) -> None:
        """Work on a step begins or goes on."""
        self._since = self._clock()

    def pause(self) -> None:
        if self._since is not None:
            self._seconds, self._since = self._seconds + self._clock() - self._since, None

    def end_step(self, largest: Callable[[float], float] = float) -> None:
        """With several ranks, `largest` must turn each one's number into the largest of them."""
        self.pause()
        seconds, self._seconds = self._seconds, 0.0
        if not self.measuring:
            self._plain.append(seconds)
            self._gap -= 1
            return
        self._measured.append(seconds)
        self._measured_seconds += seconds if self._readings else 0  # the first finds the examples
        self._readings += 1
        if self._readings >= FIRST_READINGS:
            self._gap = round(largest(self._affordable_gap()))

    def _affordable_gap(self) -> int:
        if not self._plain:
            return FIRST_GAP if self._measured_seconds >= FIRST_SECONDS else 0
        plain = max(statistics.median(self._plain), 1e-9)
        extra = statistics.median(self._measured) / plain - 1
        # At least one step is left out, to keep the comparison fresh.
        return min(max(math.ceil(extra / BUDGET), 1), LONGEST_GAP)
