"""Learning-rate factors. They follow the share of the budget spent, not a count of steps."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Constant:
    """A linear rise over the first `warmup` of the budget, then 1."""

    warmup: float = 0.0

    def __call__(self, share: float) -> float:
        if share < self.warmup:
            return share / self.warmup
        return self.after_warmup((share - self.warmup) / (1 - self.warmup))

    def after_warmup(self, share: float) -> float:
        return 1.0


@dataclass(frozen=True)
class Linear(Constant):
    final: float = 0.0

    def after_warmup(self, share: float) -> float:
        return self.final + (1 - self.final) * (1 - share)


@dataclass(frozen=True)
class Cosine(Linear):
    def after_warmup(self, share: float) -> float:
        return super().after_warmup((1 - math.cos(math.pi * share)) / 2)
