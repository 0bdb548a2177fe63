"""How the learning rate follows the batch."""

import math
from collections.abc import Collection

COUPLINGS = ("none", "linear", "sqrt", "noise")


def takes_normalized_steps(options: Collection[str]) -> bool:
    """Whether an optimizer with these options divides by the gradient's size, as Adam does."""
    return "eps" in options or "betas" in options


def rate_gain(
    coupling: str, start: float, batch: float, noise_scale: float, normalized: bool
) -> float:
    """The factor for a rate that belongs to the batch `start`.

    `noise` is (1 + n / start) / (1 + n / batch): linear in the batch below the noise scale n, and
    flat above it (Johnson et al. 2020). Optimizers with `normalized` steps, such as Adam, take its
    square root.
    """
    if coupling == "linear":
        return batch / start
    if coupling == "sqrt":
        return math.sqrt(batch / start)
    if coupling == "none" or math.isnan(noise_scale):
        return 1.0
    if math.isinf(noise_scale):
        gain = batch / start
    else:
        gain = (1 + noise_scale / start) / (1 + noise_scale / batch)
    return math.sqrt(gain) if normalized else gain
