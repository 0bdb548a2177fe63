"""Stochastic and full gradient descent."""

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from noisebatch.optim.base import ProximalMethod, can_fuse
from noisebatch.optim.penalty import Group, prox_
from noisebatch.tensors.sandbox import gradient_of
from noisebatch.theory.step_sizes import Smoothness, strongly_convex_sgd_rate


class SGD(ProximalMethod):
    """v ← momentum · v + g + weight_decay · w, and w ← prox(w − lr · v).

    The proximal step has length lr / (1 − momentum), so that momentum does not move the optimum.
    Without a penalty this is `torch.optim.SGD`.

    Args:
        l2, l1: the penalty (l2 / 2) ‖w‖² + l1 ‖w‖₁. Give biases a group with neither.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        l2: float = 0.0,
        l1: float = 0.0,
    ) -> None:
        super().__init__(params, lr=lr, momentum=momentum, weight_decay=weight_decay, l2=l2, l1=l1)

    def update_all(self, parameters: list[Tensor], group: Group) -> None:
        momentum, rate = group["momentum"], group["lr"]
        velocities = [self._velocity(p) if momentum else None for p in parameters]
        fused = all(map(can_fuse, parameters, velocities, strict=True))
        sgd(
            parameters, list(map(gradient_of, parameters)), velocities, fused=fused, lr=rate,
            momentum=momentum, weight_decay=group["weight_decay"], dampening=0, nesterov=False,
            maximize=False, foreach=not fused,
        )  # fmt: skip
        for parameter in parameters if group["l1"] or group["l2"] else ():
            prox_(parameter, rate / (1 - momentum), group)

    def _velocity(self, parameter: Tensor) -> Tensor:
        state: dict[str, Tensor] = self.state[parameter]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        return state["momentum_buffer"]

    def safe_rate(self, smoothness: Smoothness, batch: int, smallest_batch: int) -> float:
        momentum: float = self.defaults["momentum"]
        return (1 - momentum) / smoothness.at(batch)


class GD(SGD):
    """`SGD` on the whole training set, which in a plain loop the caller must give it."""

    finite_sum = whole_batch = True


class StronglyConvexRate(LRScheduler):
    """Sets SGD's rate to min(1 / 2L, 2 / (μ (t + 1))). Step it after every optimizer step."""

    def __init__(self, optimizer: Optimizer, smoothness: float, convexity: float) -> None:
        self.smoothness, self.convexity = smoothness, convexity
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        rate = strongly_convex_sgd_rate(self.smoothness, self.convexity, self.last_epoch)
        return [rate] * len(self.optimizer.param_groups)
