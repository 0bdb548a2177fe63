"""No control: the baseline."""

from noisebatch.control.base import Controller, Observation, State


class FixedController(Controller):
    """Always `batch_size`. Noise is still measured."""

    def update(self, state: State, seen: Observation) -> State:
        return state

    def size(self, state: State) -> int:
        return self.batch_size
