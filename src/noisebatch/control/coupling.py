"""How the learning rate follows the batch."""

import math
from collections.abc import Collection

COUPLINGS = ("none", "linear", "sqrt", "noise", "capped")
ADAM_FACTOR = 2  # the noise scale in Adam's own geometry is up to this much larger


def takes_normalized_steps(options: Collection[str]) -> bool:
    """Whether an optimizer with these options divides by the gradient's size, as Adam does."""
    return "eps" in options or "betas" in options


def rate_gain(
    coupling: str, start: float, batch: float, noise_scale: float, normalized: bool
) -> float:
    """The factor for a rate that belongs to the batch `start`.

    `noise` is (1 + n / start) / (1 + n / batch): linear in the batch below the noise scale n, and
    flat above it (Johnson et al. 2020). `capped` is the same with a sharp corner. Optimizers with
    `normalized` steps, such as Adam, take the square root of either.
    """
    if coupling == "linear":
        return batch / start
    if coupling == "sqrt":
        return math.sqrt(batch / start)
    if coupling == "none" or math.isnan(noise_scale):
        return 1.0
    if math.isinf(noise_scale):
        gain = batch / start
    elif coupling == "capped":
        gain = min(batch, max(start, noise_scale * (ADAM_FACTOR if normalized else 1))) / start
    else:
        gain = (1 + noise_scale / start) / (1 + noise_scale / batch)
    return math.sqrt(gain) if normalized else gain
