"""The rate and the weight decay that follow from the budget, for Muon from random weights."""

import math

from torch import nn

from noisebatch.config.build import Settings
from noisebatch.tensors.spectra import looks_trained

DISTANCE = 1.7  # R of SGD's rule R / √T, in units of the first weights
HEAD_START = 450  # steps added to T, since the rule alone would make a short run unstable
# At the peak rate, the weights shrink by e in so many steps, and so large a part of the run more.
LEAST_MEMORY, MEMORY = 250, 0.5
TUNING_BATCH = 32
TRAINED_START = "the weights are trained already, so AdamW tunes them at a rate found by pilots"


def budget_rate(steps: float) -> float:
    return DISTANCE / math.sqrt(HEAD_START + steps)


def budget_decay(steps: float, rate: float) -> float:
    return 1 / ((LEAST_MEMORY + MEMORY * steps) * rate)


def for_trained_weights(settings: Settings, model: nn.Module) -> Settings:
    """The settings that change if the weights are trained already, as the rule would wreck them."""
    if settings["optimizer"]["lr"] != "budget":
        return {}
    is_known = settings["init_from"] is not None or settings["model"].get("pretrained") is True
    if not (is_known or looks_trained(model)):
        return {}
    fixed = {"name": "fixed", "batch_size": TUNING_BATCH, "smoothing": None, "coupling": "none"}
    adam = {"name": "adamw", "lr": "auto", "usual_lr": 3e-4, "betas": [0.9, 0.999], "eps": 1e-8}
    adam |= {"weight_decay": 0.01, "half_life": "examples", "clip": settings["optimizer"]["clip"]}
    is_ours = settings["controller"]["name"] == "cost"
    return {"optimizer": adam} | ({"controller": fixed} if is_ours else {})
