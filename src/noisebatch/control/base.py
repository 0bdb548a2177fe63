"""What every controller has: settings, bounds, and a pure update of its state."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from noisebatch.control.coupling import COUPLINGS
from noisebatch.errors import InputError
from noisebatch.noise.reading import Reading

# Named numbers, which go into checkpoints as they are. "size" is the batch size before rounding.
State = dict[str, float]


@dataclass(frozen=True)
class Controller(ABC):
    """Chooses the batch size.

    Attributes:
        C: how much noise to average away; the batch aims at C / micro_batch times the noise scale.
        batch_size: the first batch.
        smoothing: the part of the old value that each moving average keeps.
        coupling: how the learning rate follows the batch; see `rate_gain`.
        normalized: the optimizer divides by the gradient's size, as Adam does.
    """

    C: float = 100.0
    batch_size: int = 64
    min_batch: int = 16
    max_batch: int = 512
    smoothing: float = 0.8
    micro_batch: int = 16
    coupling: str = "none"
    normalized: bool = False

    SIZES: ClassVar[tuple[str, ...]] = ("batch_size", "min_batch", "max_batch")
    adapts: ClassVar[bool] = True
    measure_every: ClassVar[int] = 1
    follows_C: ClassVar[bool] = True
    halves_small_batches: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not 0 < self.C < math.inf:
            raise InputError(f"controller.C must be positive and finite, not {self.C}")
        if not 0 <= self.smoothing < 1:
            raise InputError(f"controller.smoothing must be in [0, 1), not {self.smoothing}")
        if self.coupling not in COUPLINGS:
            choices = ", ".join(COUPLINGS)
            raise InputError(f"controller.coupling must be one of {choices}, not {self.coupling}")
        if self.batch_size < 1:
            raise InputError(f"controller.batch_size must be at least 1, not {self.batch_size}")
        if self.min_batch < 1:
            raise InputError(f"controller.min_batch must be at least 1, not {self.min_batch}")
        if self.min_batch > self.max_batch:
            raise InputError(
                f"controller.min_batch ({self.min_batch}) is above "
                f"controller.max_batch ({self.max_batch})"
            )

    def start(self) -> State:
        return {"size": self.first_size}

    @abstractmethod
    def update(self, state: State, reading: Reading) -> State: ...

    def advance(self, state: State, seconds: float) -> State:
        """After every step, measured or not. `seconds` is known only while `is_timing`."""
        return state

    def is_timing(self, state: State) -> bool:
        return False

    def costs(self, state: State) -> dict[str, float]:
        """What the timings showed."""
        return {}

    @property
    def probe_every(self) -> int:
        """The steps between probes of the curvature; 0 for none."""
        return 0

    def size(self, state: State) -> int:
        """The batch to draw: a size that the user named, or else whole micro-batches."""
        size = round(state["size"])
        named = state["size"] == self.batch_size or size in (self.min_batch, self.max_batch)
        if size >= self.micro_batch and not named:
            size = self.micro_batch * round(state["size"] / self.micro_batch)
        return int(self.clamp(max(size, 2)))  # one example would give no reading to grow on

    @property
    def first_size(self) -> float:
        """The batch that the learning rate belongs to."""
        return self.clamp(self.batch_size) if self.adapts else self.batch_size

    @property
    def bounds(self) -> tuple[int, int]:
        """The smallest and the largest batch that it can choose."""
        return (self.min_batch, self.max_batch) if self.adapts else (self.batch_size,) * 2

    @property
    def ceiling(self) -> int:
        """Where the batch comes to rest when the noise asks for ever more."""
        return self.max_batch

    def clamp(self, size: float) -> float:
        return min(max(size, self.min_batch), self.max_batch)

    def blend(self, size: float, target: float) -> float:
        return self.smoothing * size + (1 - self.smoothing) * self.clamp(target)
