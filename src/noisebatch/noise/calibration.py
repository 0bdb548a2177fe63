"""Corrects the variance of a model whose BatchNorm layers couple the examples.

Shares of one backward pass overstate how much the gradient varies between batches. Now and then
the next batch is also run at the previous weights. Two independent batches give an unbiased
variance, S = ‖ḡ₁ − ḡ₂‖² / (1/B₁ + 1/B₂), and its ratio to the shares' figure scales every reading.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from noisebatch.noise.engines.taps import uncompiled
from noisebatch.tensors.device import Scale
from noisebatch.tensors.norms import squared_norm, widen
from noisebatch.tensors.sandbox import Losses, backward, gradient_of, sandbox, weights_swapped

LONGEST_INTERVAL = 64  # readings; each calibration costs one more forward and backward pass
SPACING = 10  # the interval is this part of the readings so far
MEMORY = 0.9


class Calibration:
    """`ratio` is the true variance over that of the shares."""

    def __init__(self) -> None:
        self._readings = 0
        self._next_at = 1
        self._true = self._measured = 0.0
        self._first: dict[str, Any] | None = None  # the first batch of a pair
        self._kept: list[Tensor] | None = None
        self._pair: tuple[Tensor, float] | None = None

    @property
    def ratio(self) -> float:
        return self._true / self._measured if self._true > 0 and self._measured > 0 else 1.0

    def compare(
        self,
        model: nn.Module,
        parameters: Sequence[Tensor],
        losses: Losses,
        batch: Any,
        examples: int,
        scale: Scale,
    ) -> None:
        """Before a batch is trained on, complete the pair that is waiting for it."""
        first, self._first = self._first, None
        if first is None or [w.shape for w in first["weights"]] != [p.shape for p in parameters]:
            return
        weights = {p: w.to(p) for w, p in zip(first["weights"], parameters, strict=True)}
        with sandbox(model), uncompiled(), weights_swapped(weights):
            for loss in losses(batch):
                backward(loss)
            gradients = _gradients(parameters, scale)
        pairs = zip(first["gradients"], gradients, strict=True)
        distance = torch.stack([squared_norm(a.to(b) - b) for a, b in pairs]).sum()
        self._pair = distance / (1 / first["examples"] + 1 / examples), first["variance"]

    def pending(self, like: Tensor) -> Tensor:
        """The completed pair's S, still on the device, so that it can travel with the reading."""
        return like.new_zeros(1) if self._pair is None else self._pair[0].to(like)[None]

    def keep_gradient(self, parameters: Sequence[Tensor], scale: Scale) -> None:
        """Call while `.grad` holds `scale` times the batch's gradient, and nothing else."""
        due = self._readings + 1 >= self._next_at
        self._kept = _gradients(parameters, scale) if due else None

    def drop_pair(self) -> None:
        """Give up the waiting pair, as when the next batch will have another loss function."""
        self._first = None

    def observe(
        self, variance: float, true: float, parameters: Sequence[Tensor], examples: int
    ) -> None:
        """Take a batch's uncorrected S and the `pending` one."""
        kept, self._kept = self._kept, None
        if self._pair is not None:
            measured = (self._pair[1] + variance) / 2
            self._pair = None
            # A repeated batch gives zero. The ratio falls fast in the first steps, so a later pair
            # counts for more, however large its gradients are.
            if 0 < true < math.inf and 0 < measured < math.inf and true > 1e-6 * measured:
                self._true = MEMORY * self._true + self._readings**2 * true / measured
                self._measured = MEMORY * self._measured + self._readings**2
        self._readings += 1
        if kept is not None and math.isfinite(variance):
            self._next_at = self._readings + min(1 + self._readings // SPACING, LONGEST_INTERVAL)
            self._first = {
                "weights": [parameter.detach().clone() for parameter in parameters],
                "gradients": kept,
                "examples": examples,
                "variance": variance,
            }

    def state_dict(self) -> dict[str, Any]:
        counters = [self._readings, self._next_at, self._true, self._measured]
        return {"counters": counters, "first": self._first}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._readings, self._next_at, self._true, self._measured = state["counters"]
        self._first = state["first"]


def _gradients(parameters: Sequence[Tensor], scale: Scale) -> list[Tensor]:
    return [widen(gradient_of(parameter)) / scale for parameter in parameters]
