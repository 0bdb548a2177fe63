"""No control: the baseline."""

from noisebatch.control.base import Controller, State
from noisebatch.noise.reading import Reading


class FixedController(Controller):
    """Always `batch_size`, whatever the bounds. Noise is still measured."""

    adapts = False

    def update(self, state: State, reading: Reading) -> State:
        return state

    def size(self, state: State) -> int:
        return self.batch_size
