"""AdamW for the application. It has no proximal step, so the penalty joins the gradient."""

import math
from typing import Any

import torch

from noisebatch.optim.base import GradientOptimizer, can_fuse
from noisebatch.optim.penalty import Group, subgradient
from noisebatch.optim.source import Closure, Source


def set_second_beta(optimizer: torch.optim.Optimizer, group: Group, beta: float) -> None:
    """Change Adam's β₂ in mid-run. Its correction assumes one β₂, so the sums are rescaled."""
    if (before := group["betas"][1]) == beta:
        return
    for state in filter(None, map(optimizer.state.get, group["params"])):
        if "exp_avg_sq" in state:
            steps = torch.as_tensor(state["step"]).clamp(min=1)
            state["exp_avg_sq"].mul_(_warmed(beta, steps) / _warmed(before, steps))
    group["betas"] = (group["betas"][0], beta)


def _warmed(beta: float, steps: torch.Tensor) -> torch.Tensor:
    """1 − βᵗ, with its digits."""
    return -torch.expm1(steps * math.log(max(beta, 1e-30)))


class AdamLike(GradientOptimizer):
    """An optimizer with Adam's moving averages.

    Attributes:
        half_life: `examples` if β₂ is to keep its half-life as the batch changes, or else `steps`.
    """

    run_options = ("half_life",)
    half_life = "steps"

    def fill_gradient(self, source: Source) -> Any:
        return source.batch(common={p: subgradient(p, group) for p, group in self._penalized()})

    def set_batch(self, multiple: float) -> None:
        for group in self.param_groups if self.half_life == "examples" else ():
            # With a shorter memory than the gradient's, steps could grow without bound.
            first, second = self.defaults["betas"]
            set_second_beta(self, group, max(second**multiple, min(first, second)))


class AdamW(AdamLike, torch.optim.AdamW):
    def step(self, closure: Closure | None = None) -> Any:
        """Update by torch's fused kernel, which on the CPU is three times as fast as its default.

        It is chosen for each step, since a fused optimizer would take over the loss scale, and a
        checkpoint may be resumed on another device.
        """
        for group in self.param_groups:
            group["fused"] = all(map(can_fuse, group["params"])) or None
        try:
            return super().step(closure)
        finally:
            for group in self.param_groups:
                group["fused"] = None
