"""Optimizers that follow the batch's own gradient."""

import torch
from torch import Tensor

from noisebatch.objective import Batch, Objective, Observer


class BatchGradient:
    """An optimizer's first half: fill `.grad`. `step()` is the second."""

    def fill_gradient(self, objective: Objective, batch: Batch, observe: Observer) -> Tensor:
        """Returns the batch's loss."""
        return objective.backward(batch, observe=observe)


class SGD(BatchGradient, torch.optim.SGD):
    pass


class AdamW(BatchGradient, torch.optim.AdamW):
    pass
