"""The rule on a filtered noise scale."""

from noisebatch.control.base import Controller, State
from noisebatch.control.tracking import NoiseTracker, is_informative
from noisebatch.noise.reading import Reading


class KalmanController(Controller):
    """As `variance`, with a Kalman filter in place of the moving averages.

    The filter trusts a reading as far as its batch allows, and speeds up after a jump.
    """

    def start(self) -> State:
        return super().start() | NoiseTracker()._asdict()

    def update(self, state: State, reading: Reading) -> State:
        tracker = NoiseTracker.within(state).update(reading)
        if not is_informative(reading):
            return state
        target = self.C / self.micro_batch * tracker.noise_scale
        kept = self.smoothing**2  # the filter has done most of the smoothing
        return {
            "size": state["size"] ** kept * self.clamp(target) ** (1 - kept),
            **tracker._asdict(),
        }
