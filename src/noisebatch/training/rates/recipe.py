"""The rate and the weight decay that follow from the budget, for Muon from random weights."""

import math
from typing import NamedTuple

from torch import nn

from noisebatch.config.build import Settings
from noisebatch.control import CostController
from noisebatch.tensors.spectra import looks_trained

DISTANCE = 1.7  # R of SGD's rule R / √T, in units of the first weights
HEAD_START = 450  # steps added to T, since the rule alone would make a short run unstable
# At the peak rate, the weights shrink by e in so many steps, and so large a part of the run more.
LEAST_MEMORY, MEMORY = 250, 0.5
FRESH_EPOCHS, MOST_REPEATS, SHORTEST_MEMORY = 4, 9, 100
TUNING_BATCH = 32
TRAINED_START = "the weights are trained already, so AdamW tunes them at a rate found by pilots"


class Length(NamedTuple):
    """Of a whole run at the current batch. `epochs` is 0 for a stream."""

    steps: float
    epochs: float

    @property
    def repeats(self) -> float:
        """Above 1, the run sees its data so often that it must be held back from overfitting."""
        return max(self.epochs / FRESH_EPOCHS, 1)


def budget_rate(run: Length) -> float:
    return DISTANCE / math.sqrt((HEAD_START + run.steps) * min(run.repeats, MOST_REPEATS))


def budget_decay(run: Length, rate: float) -> float:
    return 1 / (max((LEAST_MEMORY + MEMORY * run.steps) / run.repeats, SHORTEST_MEMORY) * rate)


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
    if settings["controller"]["name"] != "cost":
        return {"optimizer": adam}
    noise = settings["noise"] | {
        "every": settings["noise"]["every"] or CostController.measure_every
    }
    return {"optimizer": adam, "controller": fixed, "noise": noise}
