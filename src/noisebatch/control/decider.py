"""Everything between one step's reading and the next step."""

import math
import time
from collections.abc import Callable
from typing import Any

from noisebatch.control.base import A_CONTROLLER, Controller, Job, Observation
from noisebatch.control.coupling import rate_gain
from noisebatch.control.estimators import Estimate, restored
from noisebatch.control.recommendation import NoiseHistory, Recommendation, recommend
from noisebatch.errors import whole_from
from noisebatch.noise.reading import Reading


class Decider:
    """Keeps the one estimate of the noise scale, and lets a controller act on it.

    >>> from noisebatch.control import VarianceController
    >>> decider = Decider(VarianceController(C=16, smoothing=0))
    >>> figures = decider.update(Reading(1.0, 6.0, 128.0, 1.0, batch_size=64, micro_batches=4))
    >>> figures["noise_scale"], decider.batch_size
    (128.0, 128)

    Args:
        every: measure one step in this many; by default, as often as the controller needs.
    """

    def __init__(self, controller: Controller, every: int | None = None) -> None:
        A_CONTROLLER.check(controller=controller)
        self.every = controller.measure_every if every is None else every
        whole_from(1).check(every=self.every)
        self._is_every_given = every is not None
        self.controller, self.job, self.steps = controller, Job(), 0
        self.history = NoiseHistory()
        self._state, self._estimate = controller.start(), controller.first_estimate()
        self._layers: dict[str, Estimate] = {}
        self._peak_rate: float | None = None
        self._clock = time.perf_counter()

    def serve(self, job: Job) -> None:
        """Take note of the job as it is now. The highest of its rates is kept."""
        self.job, self._peak_rate = job, max(self._peak_rate or 0, job.rate or 0) or None

    def rebound(self, controller: Controller, restart: bool) -> None:
        """Go on with the same controller under other bounds; if `restart`, from its start."""
        self.controller = controller
        if restart:
            self._state = controller.start()

    @property
    def measuring(self) -> bool:
        """Whether the next step is to be measured."""
        if self._is_every_given:
            return self.steps % self.every == 0
        return self.controller.wants_reading(self._state, self.steps)

    @property
    def probing(self) -> bool:
        """Whether the next step's reading is to come with a probe of the curvature."""
        interval = math.ceil(self.controller.probe_every / self.every) * self.every
        return interval > 0 and self.steps % interval == 0

    @property
    def timing(self) -> bool:
        """Whether `update` will read the clock, so that a device must have finished its work."""
        return self.controller.is_timing(self._state)

    @property
    def noise_scale(self) -> float:
        return self._estimate.noise_scale

    @property
    def batch_size(self) -> int:
        """The size that the next step should have."""
        return self.controller.size(self._state)

    @property
    def gradual_multiple(self) -> float:
        """The unrounded batch over the first, if the controller always moves it slowly."""
        is_gradual = self.controller.is_gradual
        return self._state["size"] / self.controller.first_size if is_gradual else 1.0

    def gain(self, batch_size: int) -> float:
        """The factor for the learning rate of a step on this batch."""
        if self.timing and not self.controller.couples_trials:
            return 1.0
        coupling, normalized = self.controller.coupling, self.job.normalized
        return rate_gain(coupling, self._rate_batch, batch_size, self.noise_scale, normalized)

    def update(
        self,
        reading: Reading | None,
        slowest: Callable[[float], float] = float,
        examples: int | None = None,
    ) -> dict[str, float]:
        """End a step, whose reading is None if it was not measured. Returns the figures to log.

        With several ranks, `slowest` must turn each one's seconds into the largest of them.
        """
        figures = {} if reading is None else self._absorb(reading)
        before, self._clock = self._clock, time.perf_counter()
        seconds = slowest(self._clock - before) if self.timing else math.nan
        seen = Observation(reading, self.noise_scale, seconds, self.job.normalized, examples)
        state = self.controller.update(self._state, seen)
        self._state = self._state if math.isnan(state["size"]) else state
        self.steps += 1
        return figures

    @property
    def costs(self) -> dict[str, float]:
        """What a step and an example cost, if the controller has timed them."""
        return self.controller.costs(self._state)

    @property
    def is_futile(self) -> bool:
        """Whether the batch stays as it is, because a larger one would save next to no time."""
        return self.controller.is_futile(self._state)

    @property
    def recommendation(self) -> Recommendation | None:
        """A fixed batch for this job, and its rate. None until there are ten readings."""
        return self.recommend(self._peak_rate)

    def recommend(self, rate: float | None) -> Recommendation | None:
        """The same for a job whose peak rate was this."""
        batch = self.history.mean_batch if self.controller.coupling == "none" else self._rate_batch
        job = self.job._replace(rate=rate, batch=batch)
        return recommend(self.history.median, self.costs.get("step_cost"), job)

    @property
    def _rate_batch(self) -> float:
        return self.job.batch or self.controller.first_size

    def _absorb(self, reading: Reading) -> dict[str, float]:
        self._estimate = self._estimate.update(reading)
        if reading.is_finite:
            self.history.add(self.noise_scale, reading.batch_size)
        figures = self._figures(reading, self._estimate)
        for name, layer in reading.layers.items():
            estimate = self._layers.get(name, self.controller.first_estimate()).update(layer)
            self._layers[name] = estimate
            figures |= {f"{key}/{name}": v for key, v in self._figures(layer, estimate).items()}
        return figures

    def _figures(self, reading: Reading, estimate: Estimate) -> dict[str, float]:
        figures = {"grad_norm": reading.grad_norm, "noise_scale": estimate.noise_scale}
        # One micro-batch says nothing of the variance, though `raw` acts on its zero.
        if reading.micro_batches > 1 or not self.controller.halves_small_batches:
            figures |= {"grad_variance": reading.grad_variance, "snr": reading.snr}
        return figures

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "control": self._state,
            "estimate": self._estimate._asdict(),
            "layers": {name: estimate._asdict() for name, estimate in self._layers.items()},
            "history": (dict(self.history.examples), self.history.readings),
            "peak_rate": self._peak_rate,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        start = self.controller.first_estimate()
        self.steps, self._state = state["steps"], self.controller.start() | state["control"]
        self._estimate = restored(start, state["estimate"])
        self._layers = {name: restored(start, saved) for name, saved in state["layers"].items()}
        self.history, self._peak_rate = NoiseHistory(*state["history"]), state["peak_rate"]
