"""The default controller's target, on a filtered noise scale."""

from noisebatch.control.base import Observation, ProportionalController, State
from noisebatch.control.estimators import Estimate, KalmanFilter, is_informative


class KalmanController(ProportionalController):
    """As `variance`, with a Kalman filter in place of the moving averages.

    The filter trusts a reading as far as its batch allows, and speeds up after a jump.
    """

    def first_estimate(self) -> Estimate:
        return KalmanFilter()

    def update(self, state: State, seen: Observation) -> State:
        if seen.reading is None or not is_informative(seen.reading):
            return state
        target = self.clamp(self.multiple * seen.noise_scale)
        kept = self.smoothing**2  # the filter has done most of the smoothing
        return {"size": state["size"] ** kept * target ** (1 - kept)}
