"""AdamW for the application. It has no proximal step, so the penalty joins the gradient."""

from typing import Any

import torch

from noisebatch.optim.base import FirstHalf
from noisebatch.optim.penalty import subgradient
from noisebatch.optim.source import Source


class AdamW(FirstHalf, torch.optim.AdamW):
    def fill_gradient(self, source: Source) -> Any:
        loss = source.batch()
        if gradients := {p: subgradient(p, group) for p, group in self._penalized()}:
            source.add(gradients)
        return loss
