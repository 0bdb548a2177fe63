"""What one batch says about gradient noise. Plain numbers, free of torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

SNR_EPSILON = 1e-8


def noise_ratio(example_variance: float, signal: float) -> float:
    """S / G². A signal of zero or less means that noise dominates, so the ratio is infinite."""
    if math.isnan(example_variance) or math.isnan(signal) or example_variance == signal == 0:
        return math.nan
    return example_variance / signal if signal > 0 else math.inf


class Curvature(NamedTuple):
    """Unbiased estimates of S and G² from one probe, and of tr(HΣ) and GᵀHG."""

    variance: float
    signal: float
    hessian_variance: float
    hessian_signal: float


@dataclass(frozen=True)
class Reading:
    """The noise in one batch of B examples, split into m micro-batches with gradients g_i.

    Attributes:
        grad_norm: ‖ḡ‖, the norm of the batch's gradient.
        grad_variance: σ̂² = Σ w_i ‖g_i − ḡ‖², where w_i is micro-batch i's part of the loss.
        example_variance: S = B σ̂² / (m − 1), the unbiased variance of one example's gradient.
            NaN when there is one micro-batch.
        signal: G² = ‖ḡ‖² − S (1/B − 1/N), the unbiased squared true gradient. It can be negative.
        layers: the same figures for each layer, when they were asked for.
        loss: the batch's loss, where `measure_noise` computed it.
        curvature: on the steps that probed it.
    """

    grad_norm: float
    grad_variance: float
    example_variance: float
    signal: float
    batch_size: int
    micro_batches: int
    layers: Mapping[str, Reading] = field(default_factory=dict, repr=False)
    loss: float = math.nan
    curvature: Curvature | None = field(default=None, repr=False)

    @property
    def snr(self) -> float:
        return self.grad_norm**2 / (self.grad_variance + SNR_EPSILON)

    @property
    def noise_scale(self) -> float:
        """S / G² of this batch alone. Over many batches, average S and G² first."""
        return noise_ratio(self.example_variance, self.signal)

    @property
    def is_finite(self) -> bool:
        """False after an overflow, and when one micro-batch left the variance unknown."""
        return math.isfinite(self.example_variance) and math.isfinite(self.signal)
