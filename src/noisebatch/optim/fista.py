"""Proximal steps with Nesterov's extrapolation."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from noisebatch.optim.base import Batches, ProximalMethod
from noisebatch.optim.penalty import Group, prox_
from noisebatch.optim.source import Source
from noisebatch.theory.step_sizes import Smoothness, nesterov


class FISTA(ProximalMethod):
    """y = w_k + β_k (w_k − w_{k−1}), and w_{k+1} = prox(y − lr · g(y)).

    β_k = (t_k − 1) / t_{k+1}, with t_1 = 1 and t_{k+1} = (1 + sqrt(1 + 4 t_k²)) / 2. On full
    batches with lr = 1/L, the gap falls as 1/k² (Beck and Teboulle 2009).

    Args:
        max_momentum: a cap on β. On mini-batches, noise piles up as β nears 1, so cap it, or
            let the batch grow or the rate fall.
        l2, l1: as for `SGD`.
    """

    needs_closure = True

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        max_momentum: float = 1.0,
        l2: float = 0.0,
        l1: float = 0.0,
    ) -> None:
        super().__init__(params, lr=lr, max_momentum=max_momentum, l2=l2, l1=l1)

    @classmethod
    def for_run(cls, params: ParamsT, batches: Batches, **options: Any) -> Self:
        if options["max_momentum"] is None:
            options["max_momentum"] = 1.0 if batches.smallest == batches.examples else 0.9
        return cls(params, **options)

    def estimate(self, source: Source) -> Any:
        momentum, self.shared["t"] = nesterov(self.shared["t"]) if self.shared else (0.0, 1.0)
        with torch.no_grad():
            for parameter, group in self._trained():
                state = self.state[parameter]
                change = parameter - state.get("previous", parameter)
                state["previous"] = parameter.clone()
                parameter.add_(change, alpha=min(momentum, group["max_momentum"]))
        loss = source.batch()
        for parameter, _ in self._trained():
            if parameter.grad is None:  # an unused weight still takes its proximal step
                parameter.grad = torch.zeros_like(parameter)
        return loss

    def update(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        prox_(parameter.add_(gradient, alpha=-group["lr"]), group["lr"], group)

    def safe_rate(self, smoothness: Smoothness, batch: int, smallest_batch: int) -> float:
        cap: float = self.defaults["max_momentum"]
        return (1 if cap >= 1 else 1 - cap) / smoothness.at(batch)
