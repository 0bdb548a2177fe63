"""What the noise callbacks share: the meter, the averages, the controller and their state."""

from collections import deque
from typing import Any

from lightning.pytorch import Callback

from noisebatch.control.average import NoiseAverage
from noisebatch.control.base import Controller, State
from noisebatch.errors import InputError
from noisebatch.noise.meter import NoiseMeter
from noisebatch.noise.reading import Reading, noise_ratio

RECENT_READINGS = 50


class NoiseCallback(Callback):
    """Turns each step's reading into logged figures and, with a controller, the next batch size.

    Attributes:
        reading: the latest reading.
        figures: what this step has to log; empty if it was not measured.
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

    def control_with(self, controller: Controller) -> None:
        self.controller = controller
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
            "recent": list(self._recent),
            "layer_averages": {name: list(pair) for name, pair in self._layer_averages.items()},
            "calibration": self.meter.calibration.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.steps, self.control_state = state_dict["steps"], state_dict["control"]
        self._average = NoiseAverage(*state_dict["average"])
        self._recent = deque(state_dict["recent"], RECENT_READINGS)
        layers = state_dict["layer_averages"].items()
        self._layer_averages = {name: NoiseAverage(*pair) for name, pair in layers}
        self.meter.calibration.load_state_dict(state_dict["calibration"])
