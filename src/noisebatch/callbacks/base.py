"""What the noise callbacks share: the meter, the averages, the controller and their state."""

import math
from collections import deque
from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback
from torch.optim import Optimizer

from noisebatch.control.average import NoiseAverage
from noisebatch.control.base import Controller, State
from noisebatch.control.coupling import rate_gain
from noisebatch.control.recommendation import NoiseHistory, Recommendation, recommend
from noisebatch.control.tracking import NoiseTracker
from noisebatch.errors import InputError
from noisebatch.noise.meter import NoiseMeter
from noisebatch.noise.reading import Reading, noise_ratio

RECENT_READINGS = 50


class NoiseCallback(Callback):
    """Turns each step's reading into logged figures and, with a controller, the next batch size.

    Attributes:
        reading: the latest reading.
        figures: what this step has to log; empty if it was not measured.
        history: the noise scale over the whole run.
        population: the size of the training set, if batches are drawn without replacement.
        peak_rate: the highest learning rate so far, before any gain; None if it is not the user's.
    """

    def __init__(self, meter: NoiseMeter, every: int, smoothing: float) -> None:
        if not isinstance(every, int) or every < 1:
            raise InputError(f"every must be a whole number of at least 1, not {every}")
        if not 0 <= smoothing < 1:
            raise InputError(f"smoothing must be in [0, 1), not {smoothing}")
        self.meter, self.every, self.smoothing = meter, every, smoothing
        self.controller: Controller | None = None
        self.control_state: State = {}
        self.reading: Reading | None = None
        self.figures: dict[str, float] = {}
        self.steps = 0
        self.history = NoiseHistory()
        self.population: int | None = None
        self.peak_rate: float | None = None
        self._normalized = False
        self._tracker = NoiseTracker()
        self._average = NoiseAverage()
        self._recent: deque[tuple[float, float]] = deque(maxlen=RECENT_READINGS)
        self._layer_averages: dict[str, NoiseAverage] = {}

    @property
    def noise_scale(self) -> float:
        """The noise scale over the last 50 readings: steadier than the logged one."""
        return noise_ratio(sum(s for s, _ in self._recent), sum(g for _, g in self._recent))

    @property
    def measuring(self) -> bool:
        return self.steps % self.every == 0

    @property
    def batch_size(self) -> int:
        """The size that the controller wants next."""
        assert self.controller is not None
        return self.controller.size(self.control_state)

    @property
    def costs(self) -> dict[str, float]:
        return {} if self.controller is None else self.controller.costs(self.control_state)

    @property
    def recommendation(self) -> Recommendation | None:
        """A fixed batch for this task, and its rate. None until there are ten readings."""
        batch = self.history.examples.total() / max(self.history.readings, 1)
        if self.controller is not None and self.controller.coupling != "none":
            batch = self.controller.first_size
        cost = self.costs.get("step_cost")
        return recommend(
            self.history.median, cost, self.population, self.peak_rate, batch, self._normalized
        )

    def see_optimizer(self, optimizer: Optimizer) -> None:
        """Those that divide by the gradient's size have an epsilon, or else a pair of betas."""
        self._normalized = not {"eps", "betas"}.isdisjoint(optimizer.defaults)
        if self.controller is not None:
            self.control_with(self.controller)

    def gain(self, batch_size: int) -> float:
        """The factor for the learning rate of a step on this batch."""
        controller, noise_scale = self.controller, self._tracker.noise_scale
        if controller is None or controller.is_timing(self.control_state):
            return 1.0
        start = controller.first_size
        return rate_gain(controller.coupling, start, batch_size, noise_scale, self._normalized)

    def end_step(self, seconds: float = math.nan) -> None:
        self.steps += 1
        if self.controller is not None:
            self.control_state = self.controller.advance(self.control_state, seconds)

    def control_with(self, controller: Controller) -> None:
        self.controller = replace(controller, normalized=self._normalized)
        self.control_state = controller.start() | self.control_state  # a checkpoint's state wins
        self.meter.halve = controller.halves_small_batches

    def absorb(self, reading: Reading | None) -> None:
        """Take a step's reading, or None if it was not measured."""
        self.figures = {}
        if reading is None:
            return
        self.reading = reading
        self._average = self._average.update(reading, self.smoothing)
        if reading.is_finite:
            self._recent.append((reading.example_variance, reading.signal))
            self._tracker = self._tracker.update(reading)
            self.history.add(self._tracker.noise_scale, reading.batch_size)
        if self.controller is not None:
            self.control_state = self.controller.update(self.control_state, reading)
        self.figures = self._figures(reading, self._average)
        for name, layer in reading.layers.items():
            average = self._layer_averages.get(name, NoiseAverage()).update(layer, self.smoothing)
            self._layer_averages[name] = average
            figures = self._figures(layer, average)
            self.figures |= {f"{key}/{name}": value for key, value in figures.items()}

    def _figures(self, reading: Reading, average: NoiseAverage) -> dict[str, float]:
        figures = {"grad_norm": reading.grad_norm, "noise_scale": average.noise_scale}
        # One micro-batch says nothing of the variance, though the published rule acts on its zero.
        if reading.micro_batches > 1 or not self.meter.halve:
            figures |= {"grad_variance": reading.grad_variance, "snr": reading.snr}
        return figures

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "control": self.control_state,
            "average": list(self._average),
            "tracker": list(self._tracker),
            "history": (dict(self.history.examples), self.history.readings),
            "peak_rate": self.peak_rate,
            "recent": list(self._recent),
            "layer_averages": {name: list(pair) for name, pair in self._layer_averages.items()},
            "calibration": self.meter.calibration.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.steps, self.control_state = state_dict["steps"], state_dict["control"]
        self._average = NoiseAverage(*state_dict["average"])
        self._tracker = NoiseTracker(*state_dict["tracker"])
        self.history, self.peak_rate = NoiseHistory(*state_dict["history"]), state_dict["peak_rate"]
        self._recent = deque(state_dict["recent"], RECENT_READINGS)
        layers = state_dict["layer_averages"].items()
        self._layer_averages = {name: NoiseAverage(*pair) for name, pair in layers}
        self.meter.calibration.load_state_dict(state_dict["calibration"])
