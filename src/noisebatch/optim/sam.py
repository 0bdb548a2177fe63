"""Sharpness-aware minimization."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from noisebatch.errors import NOT_NEGATIVE
from noisebatch.optim.sgd import SGD
from noisebatch.optim.source import Source
from noisebatch.tensors.norms import total_norm
from noisebatch.tensors.sandbox import gradient_of
from noisebatch.tensors.terms import Term


class SAM(SGD):
    """SGD on the batch's gradient at w + ρ g / ‖g‖, where g is its gradient at w.

    The noise that is measured is that of g. Foret et al. 2021.

    Args:
        options: as for `SGD`.
    """

    needs_closure = True

    def __init__(self, params: ParamsT, lr: float, rho: float = 0.05, **options: float) -> None:
        NOT_NEGATIVE.check(rho=rho)
        super().__init__(params, lr, **options)
        self.defaults["rho"] = rho
        for group in self.param_groups:
            group.setdefault("rho", rho)

    def estimate(self, source: Source) -> Any:
        loss = source.batch()
        with torch.no_grad():
            gradients = {parameter: gradient_of(parameter) for parameter, _ in self._trained()}
            length = total_norm(gradients.values())
            inverse = torch.where(length > 0, 1 / length, 0)
            uphill = {
                p: p.addcmul(gradients[p], inverse.to(p), value=group["rho"])
                for p, group in self._trained()
            }
        source.batch([Term(weights=uphill)], measured=False)
        return loss
