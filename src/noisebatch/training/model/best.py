"""The weights with the best validation figure so far."""

import copy
import math
from dataclasses import dataclass

from torch import Tensor, nn

from noisebatch.training.model.weights import Weights


def copy_of_weights(model: nn.Module) -> Weights:
    """On the CPU, where they take no room from training."""
    weights = model.state_dict()  # changed in place, since it carries the modules' versions
    for name, value in weights.items():
        is_tensor = isinstance(value, Tensor)
        weights[name] = value.to("cpu", copy=True) if is_tensor else copy.deepcopy(value)
    return weights


@dataclass(frozen=True)
class Best:
    """The lowest `cost` so far, with its step and weights. A cost's second part breaks ties.

    Attributes:
        waited: the validations since then.
    """

    cost: tuple[float, float] = (math.inf, math.inf)
    step: int | None = None
    weights: Weights | None = None
    waited: int = 0

    def after(self, cost: tuple[float, float], step: int, model: nn.Module) -> Best:
        if cost < self.cost:
            return Best(cost, step, copy_of_weights(model))
        return Best(self.cost, self.step, self.weights, self.waited + 1)
