"""Stochastic variance-reduced gradient."""

import random
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from noisebatch.errors import between, one_of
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
        options: as for `SGD`.

    Attributes:
        final_alpha: in the application, `alpha` moves linearly to this over the run.
    """

    final_alpha: float | None = None
    run_options = ("round_passes", "final_alpha")

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        iterate: str = "last",
        alpha: float = 1.0,
        **options: float,
    ) -> None:
        one_of("last", "random").check(iterate=iterate)
        SGD.__init__(self, params, lr, **options)
        self.iterate, self.alpha = iterate, alpha

    @property
    def alpha(self) -> float:
        return float(self.shared["alpha"])

    @alpha.setter
    def alpha(self, value: float) -> None:
        between(0, 1).check(alpha=float(value))
        self.shared["alpha"] = float(value)

    def next_snapshot(self, parameter: Tensor) -> Tensor:
        if (chosen := self.state[parameter].pop("chosen", None)) is not None:
            parameter.copy_(chosen)
        return parameter.clone()

    def estimate(self, source: Source) -> Any:
        states, steps = self._states(source), self.shared["steps"]
        # Keeping iterate t with probability 1/t makes a uniform choice from a round of any length.
        if self.iterate == "random" and self._draw() * (steps + 1) < 1:
            for parameter, state in states.items():
                state["chosen"] = parameter.detach().clone()
        alpha = self.alpha
        if self.final_alpha is not None:
            alpha += (self.final_alpha - alpha) * source.progress
        return self._corrected(source, alpha, at_snapshot=steps == 0 and alpha > 0)

    def _draw(self) -> float:
        """A uniform number. It is a function of the step, so that it needs no state."""
        return random.Random(f"{self.shared['rounds']} {self.shared['steps']}").random()
