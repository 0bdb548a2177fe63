"""Stochastic variance-reduced gradient."""

import random
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from noisebatch.errors import InputError
from noisebatch.optim.sgd import SGD
from noisebatch.optim.snapshot import SnapshotMethod
from noisebatch.optim.source import Source


class SVRG(SnapshotMethod, SGD):
    """SGD on g = ∇f_B(w) − α (∇f_B(w̃) − ∇f(w̃)). Johnson and Zhang 2013.

    Call `snapshot(closure over all data)` to start each round, then `step(closure over a batch)`.

    Args:
        iterate: where the next round starts and has its snapshot: at this round's `last` iterate,
            or at a `random` one, which is the form that has a proof.
        alpha: the coefficient of α-SVRG (Yin et al. 2023); 1 is SVRG and 0 is SGD. Assign to the
            attribute to change it.
        final_alpha: in the application, `alpha` moves linearly to this over the run.
        options: as for `SGD`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        iterate: str = "last",
        alpha: float = 1.0,
        final_alpha: float | None = None,
        round_passes: float = 1.0,
        **options: float,
    ) -> None:
        if iterate not in ("last", "random"):
            raise InputError(f"iterate must be last or random, not {iterate!r}")
        SGD.__init__(self, params, lr, **options)
        self.iterate, self.alpha, self.final_alpha = iterate, alpha, final_alpha
        self.round_passes = round_passes

    @property
    def alpha(self) -> float:
        return float(self.shared["alpha"])

    @alpha.setter
    def alpha(self, value: float) -> None:
        if not 0 <= value <= 1:
            raise InputError(f"alpha must be from 0 to 1, not {value}")
        self.shared["alpha"] = float(value)

    def next_snapshot(self, parameter: Tensor) -> Tensor:
        if (chosen := self.state[parameter].pop("chosen", None)) is not None:
            parameter.copy_(chosen)
        return parameter.clone()

    def estimate(self, source: Source) -> Any:
        if self._round_is_over(source):
            self._start_round(source)
        states, steps = self._states(), self.shared["steps"]
        # Keeping iterate t with probability 1/t makes a uniform choice from a round of any length.
        if self.iterate == "random" and self._draw() * (steps + 1) < 1:
            for parameter, state in states.items():
                state["chosen"] = parameter.detach().clone()
        alpha = self.alpha
        if self.final_alpha is not None:
            alpha += (self.final_alpha - alpha) * source.progress
        return self._corrected(source, alpha, at_snapshot=steps == 0 and alpha > 0)

    def _draw(self) -> float:
        """A function of the step, so that it needs no state and leaves other streams alone."""
        return random.Random(f"{self.shared['rounds']} {self.shared['steps']}").random()
