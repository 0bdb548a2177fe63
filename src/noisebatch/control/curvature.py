"""The default controller, on a noise scale that takes the loss's curvature into account."""

import math
from dataclasses import dataclass

from noisebatch.control.base import Observation, State
from noisebatch.control.variance import VarianceController
from noisebatch.errors import whole_from
from noisebatch.noise.reading import Curvature

MEMORY = 0.9
LARGEST_CORRECTION = 10.0
_SUMS = [f"probed_{name}" for name in Curvature._fields]


@dataclass(frozen=True, kw_only=True)
class CurvatureController(VarianceController):
    """As `variance`, with tr(HΣ) / GᵀHG in place of S / G².

    That is S / G², which every step measures, times the curvature along the noise over that along
    the gradient, which occasional probes measure. Where either curvature averages zero or less,
    the quadratic model behind the ratio has no minimum, and the factor is 1.
    """

    every: int = 25

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_from(1).check(every=self.every)

    @property
    def probe_every(self) -> int:
        return self.every

    def start(self) -> State:
        return super().start() | dict.fromkeys(_SUMS, 0.0)

    def update(self, state: State, seen: Observation) -> State:
        probe = seen.reading.curvature if seen.reading else None
        if probe is not None and probe.variance > 0:
            found = [value / probe.variance for value in probe]  # so that all probes count alike
            if all(map(math.isfinite, found)):
                pairs = zip(_SUMS, found, strict=True)
                state = state | {key: MEMORY * state[key] + value for key, value in pairs}
        corrected = seen.noise_scale * self._correction(state)
        return super().update(state, seen._replace(noise_scale=corrected))

    def _correction(self, state: State) -> float:
        sums = Curvature(*(state[key] for key in _SUMS))
        if min(sums) <= 0:
            return 1.0
        ratio = (sums.hessian_variance / sums.variance) * (sums.signal / sums.hessian_signal)
        return min(max(ratio, 1 / LARGEST_CORRECTION), LARGEST_CORRECTION)
