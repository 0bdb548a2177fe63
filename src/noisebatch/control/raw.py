"""The controller as published, kept to reproduce the reference study."""

import math

from noisebatch.control.base import Observation, ProportionalController, State
from noisebatch.noise.reading import SNR_EPSILON


class RawController(ProportionalController):
    """next = b · floor((smoothing · B + (1 − smoothing) · clamp(C σ̂² / (‖ḡ‖² + ε))) / b).

    Its defects are kept: a batch of one micro-batch reads no variance and stays there, small
    batches under-read the noise, and rounding down stalls the batch short of `max_batch`.
    """

    halves_small_batches = False

    @property
    def ceiling(self) -> int:
        # It grows only while a step's growth, (1 − smoothing) (max_batch − B), is a micro-batch.
        last_to_grow = self.max_batch - self.micro_batch / (1 - self.smoothing) + 1e-6
        return int(self.clamp(self.micro_batch * (last_to_grow // self.micro_batch + 1)))

    def update(self, state: State, seen: Observation) -> State:
        if (reading := seen.reading) is None:
            return state
        target = self.C * reading.grad_variance / (reading.grad_norm**2 + SNR_EPSILON)
        if not (math.isfinite(target) and math.isfinite(reading.grad_norm)):
            return state
        # 1 − 0.8 is a little under 0.2 in binary, which must not cost a whole micro-batch.
        micro_batches = math.floor(self.blend(state["size"], target) / self.micro_batch + 1e-9)
        return {"size": self.clamp(self.micro_batch * micro_batches)}
