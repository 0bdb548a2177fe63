"""Accelerated variance reduction."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from noisebatch.errors import InputError
from noisebatch.optim.penalty import Group, prox_
from noisebatch.optim.snapshot import SnapshotMethod
from noisebatch.optim.source import Source
from noisebatch.tensors.terms import ByParameter
from noisebatch.theory.step_sizes import Smoothness, katyusha_constants

TAU_2 = 0.5


class Katyusha(SnapshotMethod):
    """With g as in SVRG at x = τ₁ z + τ₂ w̃ + (1 − τ₁ − τ₂) y (Allen-Zhu 2017):

        z ← prox(z − α g),  y ← prox(x − lr · g),  α = lr / τ₁.

    The parameters hold y. The next snapshot is the mean of the round's y, weighted by (1 + αμ)^j,
    and `output()` gives it. Call `snapshot` and `step` as for `SVRG`.

    Args:
        lr: 1 / (3L) in the proof.
        round_steps: m, the steps between snapshots. With μ > 0, τ₁ = min(sqrt(m μ lr), ½).
        convexity: μ; by default the largest `l2`. At 0, round s has τ₁ = 2 / (s + 4).
        l2, l1: as for `SGD`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        round_steps: float | None = None,
        convexity: float | None = None,
        l2: float = 0.0,
        l1: float = 0.0,
    ) -> None:
        super().__init__(params, lr=lr, l2=l2, l1=l1)
        strongest = max(group["l2"] for group in self.param_groups)
        self.convexity = strongest if convexity is None else convexity
        self.round_steps = round_steps

    def next_snapshot(self, parameter: Tensor) -> Tensor:
        state = self.state[parameter]
        state.setdefault("z", parameter.clone())
        snapshot: Tensor = state.setdefault("mean", parameter.clone())
        return snapshot.clone()

    def estimate(self, source: Source) -> Any:
        states, shared = self._states(source), self.shared
        rate, starting = float(self.param_groups[0]["lr"]), shared["steps"] == 0
        if starting:
            shared.update(tau=self._tau(rate, source), weight=0.0)
        tau = shared["tau"]
        # The weights (1 + αμ)^j would overflow, so their sum is kept relative to the latest.
        shared["weight"] = shared["weight"] / (1 + rate / tau * self.convexity) + 1
        with torch.no_grad():
            for parameter, state in states.items():
                parameter.mul_(1 - tau - TAU_2).add_(state["z"], alpha=tau)
                parameter.add_(state["snapshot"], alpha=TAU_2)
        return self._corrected(source, 1.0, at_snapshot=starting and shared["rounds"] == 1)

    def _tau(self, rate: float, source: Source) -> float:
        steps = self.round_passes / source.epochs if source.epochs else self.round_steps
        if steps is None and self.convexity > 0:
            raise InputError("with l2 or convexity, Katyusha needs round_steps")
        if rate == 0:  # a warm-up's first step
            return TAU_2
        rounds_done = self.shared["rounds"] - 1
        return katyusha_constants(1 / (3 * rate), self.convexity, steps or 0, rounds_done)[0]

    def update(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        state, rate = self.state[parameter], group["lr"]
        long_step = rate / self.shared["tau"]
        prox_(state["z"].add_(gradient, alpha=-long_step), long_step, group)
        prox_(parameter.add_(gradient, alpha=-rate), rate, group)
        state["mean"].lerp_(parameter, 1 / self.shared["weight"])

    def output(self) -> ByParameter:
        return {p: self.state[p]["mean"] for p, _ in self._trained() if "mean" in self.state[p]}

    def safe_rate(self, smoothness: Smoothness, batch: int, smallest_batch: int) -> float:
        return 1 / (3 * smoothness.at(smallest_batch))
