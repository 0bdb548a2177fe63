"""AdamW for the application. It has no proximal step, so the penalty joins the gradient."""

from typing import Any

import torch

from noisebatch.optim.base import GradientOptimizer, can_fuse
from noisebatch.optim.penalty import subgradient
from noisebatch.optim.source import Closure, Source


class AdamW(GradientOptimizer, torch.optim.AdamW):
    def fill_gradient(self, source: Source) -> Any:
        return source.batch(common={p: subgradient(p, group) for p, group in self._penalized()})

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
