"""The default controller."""

import math

from noisebatch.control.base import Observation, ProportionalController, State


class VarianceController(ProportionalController):
    """size ← smoothing · size + (1 − smoothing) · clamp((C / micro_batch) · S / G²).

    S and G² are the smoothed unbiased estimates, so C = micro_batch asks for a batch equal to the
    noise scale (McCandlish et al. 2018). Multiplying the loss by a constant changes nothing.
    """

    def update(self, state: State, seen: Observation) -> State:
        if seen.reading is None or not seen.reading.is_finite or math.isnan(seen.noise_scale):
            return state
        return state | {"size": self.blend(state["size"], self.multiple * seen.noise_scale)}
