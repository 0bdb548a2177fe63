"""The gradient estimate that SVRG and Katyusha share."""

from typing import Any

import torch
from torch import Tensor

from noisebatch.errors import InputError
from noisebatch.optim.base import ProximalMethod
from noisebatch.optim.source import Closure, Source
from noisebatch.tensors.sandbox import gradient_of
from noisebatch.tensors.terms import Term


class SnapshotMethod(ProximalMethod):
    """g = ∇f_B(w) − α (∇f_B(w̃) − ∇f(w̃)), where the snapshot w̃ is renewed every round.

    Both batch gradients see the same dropout masks. Passes at w̃ leave running statistics alone.

    Attributes:
        round_passes: in the application, the epochs that a round takes.
    """

    needs_closure = finite_sum = True
    round_passes = 1.0
    run_options: tuple[str, ...] = ("round_passes",)

    def snapshot(self, closure: Closure) -> Any:
        """Start a round. `closure` must backpropagate the mean loss over all examples."""
        return self._start_round(self._source(closure))

    def next_snapshot(self, parameter: Tensor) -> Tensor:
        """Called once for each parameter as a round starts. The result is kept."""
        raise NotImplementedError

    def _start_round(self, source: Source) -> Any:
        with torch.no_grad():
            weights = {parameter: self.next_snapshot(parameter) for parameter, _ in self._trained()}
        loss = source.full(weights)
        for parameter, snapshot in weights.items():
            self.state[parameter].update(snapshot=snapshot, full_gradient=gradient_of(parameter))
            parameter.grad = None
        self.shared.update(rounds=self.shared.get("rounds", 0) + 1, steps=0, passes=0.0)
        return loss

    def _states(self, source: Source) -> dict[Tensor, dict[str, Tensor]]:
        """Each parameter's state. In the application, which counts epochs, rounds start here."""
        spent = self.shared.get("passes", self.round_passes)
        if source.epochs > 0 and spent >= self.round_passes - 1e-9:
            self._start_round(source)
        states = {parameter: self.state[parameter] for parameter, _ in self._trained()}
        if not all("snapshot" in state for state in states.values()):
            raise InputError(
                f"call {type(self).__name__}.snapshot before the first step, and again after "
                "adding or unfreezing parameters"
            )
        return states

    def _corrected(self, source: Source, alpha: float, at_snapshot: bool) -> Any:
        states = self._states(source)
        snapshot = Term(-alpha, {p: state["snapshot"] for p, state in states.items()})
        full = {p: state["full_gradient"] for p, state in states.items()}
        if alpha != 1:
            full = {p: alpha * gradient for p, gradient in full.items()}
        # At the snapshot the two terms cancel, and a variance of zero would mislead a controller.
        loss = source.batch([Term(), snapshot] if alpha else [Term()], full, not at_snapshot)
        self.shared["steps"] += 1
        self.shared["passes"] += source.epochs
        return loss
