"""The default controller."""

import math

from noisebatch.control.average import NoiseAverage
from noisebatch.control.base import Controller, State
from noisebatch.noise.reading import Reading


class VarianceController(Controller):
    """size ← smoothing · size + (1 − smoothing) · clamp((C / micro_batch) · S / G²).

    S and G² are the smoothed unbiased estimates, so C = micro_batch asks for a batch equal to the
    noise scale (McCandlish et al. 2018). Multiplying the loss by a constant changes nothing.
    """

    def start(self) -> State:
        return super().start() | NoiseAverage()._asdict()

    def update(self, state: State, reading: Reading) -> State:
        average = NoiseAverage(state["variance"], state["signal"]).update(reading, self.smoothing)
        if not reading.is_finite or math.isnan(average.noise_scale):
            return state
        target = self.C / self.micro_batch * average.noise_scale * self.correction(state)
        return {"size": self.blend(state["size"], target), **average._asdict()}

    def correction(self, state: State) -> float:
        return 1.0
