"""Holds the shares' variance against that of batches which are surely independent.

Shares are wrong where examples are coupled, and missing where no rule applies. Whole passes are
independent, and so are the batches of successive steps.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from noisebatch.noise.succession import SPAN, Distances, Lengths, Succession, distances_from
from noisebatch.noise.tally import Sums
from noisebatch.tensors.device import Scale

# A test needs many readings, but a ratio that lags by 3% puts the noise scale off by a fifth.
TEST_MEMORY, RATIO_MEMORY = 0.95, 0.9
DRIFT = 0.75  # of far − near: 1 if it grows with the steps between, and 1/3 if with their square
FIRST_CHECKS = 40  # readings; after them, shares that have held up are checked only now and then
CHECK_EVERY = 16
FEWEST_CHECKS = 8
# How far the shares may be off before they count as coupled. Moving weights blur the second test.
PASS_MARGIN, STEP_MARGIN = 0.03, 0.15
STANDARD_ERRORS = 3.0
SUSPICION = 0.3  # of the threshold; above it, every reading is checked and a finding stands
SMALLEST_RATIO = 0.05

Gradients = Callable[[], Sequence[Tensor]]  # a step's, flat, and times a scale; seldom asked for


@dataclass
class Comparison:
    """Moving sums of a figure that is to be calibrated, and of the `Distances` beside it."""

    memory: float = TEST_MEMORY
    count: int = 0
    weight: float = 0.0
    own: float = 0.0
    near: float = 0.0
    far: float = 0.0
    ceiling: float = 0.0
    scatter: float = 0.0

    def add(self, own: float, near: float, far: float, ceiling: float) -> None:
        # A repeated batch gives no distance.
        if not (0 < own < math.inf and 1e-6 * own < near < math.inf):
            return
        self.count += 1
        # The ratio changes fast in the first steps, so later ones count for more.
        weight = min(self.count, 100) ** 2
        miss = weight * (near - own * (self.near / self.own if self.own else 1))
        self.scatter = self.memory**2 * self.scatter + miss * miss
        added = {"weight": 1, "own": own, "near": near, "far": far, "ceiling": ceiling}
        for name, value in added.items():
            setattr(self, name, self.memory * getattr(self, name) + weight * value)

    @property
    def drift(self) -> float:
        """The part of the near distance that is due to the moving weights."""
        # Plain SGD overshoots, so that neighbours are opposed by as much as they would agree.
        overshoot = 2 * (self.near - self.ceiling)
        return max(DRIFT * (self.far - self.near), overshoot)

    @property
    def ratio(self) -> float:
        return max((self.near - self.drift) / self.own, SMALLEST_RATIO) if self.own else math.nan

    def ratio_for(self, own: float) -> float:
        """With a new figure among the others, since one over an average without it is too large."""
        if not self.own:
            return 1.0
        over_mean = own * self.weight / self.own if self.weight else 1
        return self.ratio / (self.memory + (1 - self.memory) * over_mean)

    def exceeds(self, margin: float) -> float:
        """How surely the ratio lies above 1 + margin: 1 is the threshold."""
        doubt = margin * self.own + STANDARD_ERRORS * math.sqrt(self.scatter)
        excess = min(self.near - self.drift, self.far) - self.own
        return excess / doubt if self.count >= FEWEST_CHECKS else 0.0


class Calibration:
    """Gives each parameter's S by the best means that a step allows.

    Args:
        suspicious: also test for coupling that the graph does not show, such as Mixup's.
    """

    def __init__(self, suspicious: bool = True) -> None:
        self._suspicious, self.found_coupled = suspicious, False
        self._succession, self._readings, self._steps_to_follow = Succession(), 0, 0
        self._read, self._unread, self._passes = Comparison(), Comparison(), Comparison()
        self._recent = Comparison(RATIO_MEMORY)  # of what was read
        self._awaited: list[tuple[float, Lengths]] = []  # each with the S that was read
        self._latest: tuple[float, list[int], int] = 0.0, [], 0  # S read, the unread, the examples

    @property
    def awaited(self) -> list[Tensor]:
        """What the next reading is to bring from the device, for `receive`."""
        return [lengths.norms for _, lengths in self._awaited]

    def receive(self, numbers: Sequence[Sequence[float]]) -> None:
        for (own, lengths), norms in zip(self._awaited, numbers, strict=False):
            self._compare(own, *distances_from(norms, lengths.examples))
        self._awaited = []

    def variances(
        self, sums: Sums, coupled: bool, gradients: Gradients, scale: Scale
    ) -> list[float]:
        by_shares, unread = sums.by_shares(), sums.unread
        read = [slot for slot in range(len(by_shares)) if slot not in unread]
        own = sum(by_shares[slot] for slot in read)
        self._readings += 1
        if sums.passes > 1:
            self._stop_following()
            by_passes = sums.by_passes()
            if self._suspicious and sums.micro_batches > sums.passes:
                true = sum(by_passes[slot] for slot in read)
                self._passes.add(own, true, true, math.inf)
                self.found_coupled |= self._passes.exceeds(PASS_MARGIN) > 1
            coupled = coupled or self.found_coupled
            pairs = enumerate(zip(by_passes, by_shares, strict=True))
            return [true if coupled or slot in unread else share for slot, (true, share) in pairs]

        is_due = self._readings <= FIRST_CHECKS or self._readings % CHECK_EVERY == 0
        is_due = is_due or self._read.exceeds(STEP_MARGIN) > SUSPICION
        if coupled or unread or self.found_coupled or (self._suspicious and is_due):
            self._steps_to_follow = SPAN
        self._latest = own, sorted(unread), sums.examples
        self.follow(gradients, scale, sums.examples)
        ratio = self._recent.ratio_for(own) if coupled or self.found_coupled else 1.0
        part = self._unread.ratio
        if not self._unread.count:  # until there are distances, they are as noisy as the others
            part = ratio * own / (sums.examples * sum(sums.means[s] for s in read) or math.nan)
        return [
            part * sums.examples * mean if slot in unread else ratio * share
            for slot, (share, mean) in enumerate(zip(by_shares, sums.means, strict=True))
        ]

    @property
    def is_following(self) -> bool:
        """Whether the next step's gradient is wanted, even if it is not measured."""
        return self._steps_to_follow > 0

    def follow(self, gradients: Gradients, scale: Scale, examples: int | None) -> None:
        """Take note of any step's gradient, be it measured or not."""
        if not self.is_following:
            self._stop_following()
            return
        self._steps_to_follow -= 1
        own, slots, last_size = self._latest
        unread_slots, flat = set(slots), gradients()
        read, unread = (
            [each for slot, each in enumerate(flat) if (slot in unread_slots) == is_unread]
            for is_unread in (False, True)
        )
        if lengths := self._succession.add(read, unread, scale, examples or last_size):
            self._awaited.append((own, lengths))

    def _compare(self, own: float, read: Distances, unread: Distances) -> None:
        self._read.add(own, *read)
        self._recent.add(own, *read)
        self._unread.add(unread.ceiling, *unread)
        if self._suspicious:  # it takes more to be found coupled than to stay so
            margin = self._read.exceeds(STEP_MARGIN)
            self.found_coupled = margin > (SUSPICION if self.found_coupled else 1)

    def _stop_following(self) -> None:
        self._steps_to_follow = 0
        self._succession.clear()

    def state_dict(self) -> dict[str, Any]:
        return {
            "counters": [self._readings, self._steps_to_follow, self.found_coupled],
            "latest": self._latest,
            "awaited": [(own, *lengths) for own, lengths in self._awaited],
            "sketches": self._succession.sketches,
            "comparisons": [asdict(each) for each in (self._read, self._unread, self._passes)],
            "recent": asdict(self._recent),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._readings, self._steps_to_follow, self.found_coupled = state["counters"]
        self._awaited = [(own, Lengths(*rest)) for own, *rest in state.get("awaited", ())]
        self._latest, self._succession = state["latest"], Succession(state["sketches"])
        self._read, self._unread, self._passes = (Comparison(**c) for c in state["comparisons"])
        recent = state.get("recent", state["comparisons"][0])
        self._recent = Comparison(**recent | {"memory": RATIO_MEMORY})
