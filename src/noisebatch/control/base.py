"""What every controller has: settings, and a pure update of its state."""

import copy
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from noisebatch.control.coupling import COUPLINGS
from noisebatch.control.estimators import Estimate, KalmanFilter, MovingAverages
from noisebatch.errors import FRACTION, POSITIVE, InputError, Requirement, one_of, whole_from
from noisebatch.noise.reading import Reading

# Named numbers, which go into checkpoints as they are. "size" is the batch size before rounding.
State = dict[str, float]


class Job(NamedTuple):
    """What a decider must know of the training that it serves.

    Attributes:
        rate: the user's learning rate, before any gain. None if it follows from the data.
        batch: the batch that `rate` belongs to; by default, the controller's first.
        population: the size of the training set, if batches are drawn without replacement.
        normalized: the optimizer divides by the gradient's size, as Adam does.
    """

    rate: float | None = None
    batch: float | None = None
    population: int | None = None
    normalized: bool = False


class Observation(NamedTuple):
    """What a controller is told after a step.

    Attributes:
        reading: None if the step was not measured.
        noise_scale: the decider's estimate, which includes the reading. NaN while there is none.
        seconds: the step's time, which is known only while the controller `is_timing`.
        normalized: the optimizer divides by the gradient's size, as Adam does.
        examples: those in the step, where they can be fewer than the controller asked for.
    """

    reading: Reading | None
    noise_scale: float
    seconds: float = math.nan
    normalized: bool = False
    examples: int | None = None


@dataclass(frozen=True, kw_only=True)
class Controller(ABC):
    """Chooses the batch size.

    Attributes:
        batch_size: the first batch.
        smoothing: the part of the old value that each moving average keeps. With None, a Kalman
            filter estimates the noise scale.
        coupling: how the learning rate follows the batch; see `rate_gain`.
    """

    batch_size: int = 64
    smoothing: float | None = None
    coupling: str = "none"
    micro_batch: int = 16

    measure_every: ClassVar[int] = 1
    halves_small_batches: ClassVar[bool] = True
    couples_trials: ClassVar[bool] = False
    is_gradual: ClassVar[bool] = False

    def __post_init__(self) -> None:
        whole_from(1).check(batch_size=self.batch_size, micro_batch=self.micro_batch)
        one_of(*COUPLINGS).check(coupling=self.coupling)
        if self.smoothing is not None:
            FRACTION.check(smoothing=self.smoothing)

    def first_estimate(self) -> Estimate:
        """The estimator of the noise scale that this controller acts on, before any reading."""
        return KalmanFilter() if self.smoothing is None else MovingAverages(self.smoothing)

    def start(self) -> State:
        return {"size": self.first_size}

    @abstractmethod
    def update(self, state: State, seen: Observation) -> State:
        """The state after a step, measured or not."""

    def size(self, state: State) -> int:
        """The batch to draw next."""
        return round(state["size"])

    def wants_reading(self, state: State, step: int) -> bool:
        """Whether to measure this step, unless the user says how often."""
        return step % self.measure_every == 0

    def is_timing(self, state: State) -> bool:
        """Whether the next step is a trial, whose time `update` needs."""
        return False

    def costs(self, state: State) -> dict[str, float]:
        """What the trials showed."""
        return {}

    def is_futile(self, state: State) -> bool:
        """Whether the trials showed that a larger batch would save next to no time."""
        return False

    @property
    def probe_every(self) -> int:
        """The steps between probes of the curvature; 0 for none."""
        return 0

    @property
    def bounds(self) -> tuple[int, int]:
        """The smallest and the largest batch that it can choose."""
        return self.batch_size, self.batch_size

    @property
    def first_size(self) -> float:
        return self.clamp(self.batch_size)

    @property
    def reference_batch(self) -> float:
        """The batch that the optimizer's β₂ is meant for."""
        return self.first_size

    def clamp(self, size: float) -> float:
        smallest, largest = self.bounds
        return min(max(size, smallest), largest)

    def having(self, **settings: Any) -> Self:
        """A copy with other settings. A subclass need not be a dataclass."""
        vars(twin := copy.copy(self)).update(settings)
        twin.__post_init__()
        return twin

    def up_to(self, largest: int) -> Self:
        """The same controller with no size above `largest`."""
        sizes = [name for name in ("batch_size", "min_batch", "max_batch") if hasattr(self, name)]
        return self.having(**{name: min(getattr(self, name), largest) for name in sizes})

    def in_multiples_of(self, batch: int) -> Self:
        """The same controller for a job whose steps are made of whole batches of this size."""
        return self.having(batch_size=batch * max(round(self.batch_size / batch), 1))


A_CONTROLLER = Requirement("one like KalmanController()", lambda c: isinstance(c, Controller))


@dataclass(frozen=True, kw_only=True)
class BoundedController(Controller):
    """A controller that moves the batch between two bounds.

    Attributes:
        unit: sizes are rounded to multiples of this; by default, of the micro-batch.
    """

    min_batch: int = 16
    max_batch: int = 512
    unit: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_from(1).check(min_batch=self.min_batch, max_batch=self.max_batch)
        whole_from(1).check(unit=1 if self.unit is None else self.unit)
        if self.max_batch < self.min_batch:
            raise InputError(f"max_batch ({self.max_batch}) is below min_batch ({self.min_batch})")

    def size(self, state: State) -> int:
        """A size that the user named, or else whole units."""
        exact, unit = self.clamp(state["size"]), self.unit or self.micro_batch
        if (size := round(exact)) >= unit and exact != self.batch_size and size not in self.bounds:
            size = unit * round(exact / unit)
        return int(self.clamp(max(size, 2)))  # one example would give no reading to grow on

    @property
    def bounds(self) -> tuple[int, int]:
        return self.min_batch, self.max_batch

    @property
    def ceiling(self) -> int:
        """Where the batch comes to rest when the noise asks for ever more."""
        return self.max_batch

    def in_multiples_of(self, batch: int) -> Self:
        """It starts at `batch`, or at the first multiple that `min_batch` allows."""
        if self.max_batch < batch:
            raise InputError(
                f"max_batch ({self.max_batch}) is below the batch that you train with ({batch})"
            )
        high = self.max_batch // batch * batch
        low = min(math.ceil(self.min_batch / batch) * batch, high)
        return self.having(batch_size=low, min_batch=low, max_batch=high, unit=batch)


@dataclass(frozen=True, kw_only=True)
class ProportionalController(BoundedController):
    """A controller that aims at C / micro_batch times the noise scale.

    Attributes:
        C: how much noise to average away.
    """

    C: float = 100.0
    smoothing: float = 0.8

    def __post_init__(self) -> None:
        super().__post_init__()
        POSITIVE.check(C=self.C)
        FRACTION.check(smoothing=self.smoothing)

    @property
    def multiple(self) -> float:
        """The batch that it aims at, over the noise scale."""
        return self.C / self.micro_batch

    def blend(self, size: float, target: float) -> float:
        return self.smoothing * size + (1 - self.smoothing) * self.clamp(target)
