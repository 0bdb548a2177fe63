"""Stochastic and full gradient descent."""

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import ParamsT

from noisebatch.optim.base import ProximalMethod
from noisebatch.optim.penalty import Group, prox_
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

    def update(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        if group["weight_decay"]:
            gradient = gradient.to_dense().add(parameter, alpha=group["weight_decay"])
        if momentum := group["momentum"]:
            state = self.state[parameter]
            if "momentum_buffer" not in state:
                state["momentum_buffer"] = torch.zeros_like(parameter)
            velocity = state["momentum_buffer"]
            gradient = torch.add(gradient.to_dense(), velocity, alpha=momentum, out=velocity)
        prox_(parameter.add_(gradient, alpha=-group["lr"]), group["lr"] / (1 - momentum), group)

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
