"""The penalty ψ(w) = (l2 / 2) ‖w‖² + l1 ‖w‖₁, with `l2` and `l1` set in each parameter group."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

Group = dict[str, Any]


def value(weights: Tensor, group: Group) -> float:
    weights = weights.detach().cpu().double()
    return float(group["l2"] / 2 * weights.square().sum() + group["l1"] * weights.abs().sum())


def subgradient(weights: Tensor, group: Group) -> Tensor:
    return cast(Tensor, group["l2"] * weights.detach() + group["l1"] * weights.detach().sign())


def prox_(weights: Tensor, step: float, group: Group) -> Tensor:
    """w ← argmin_v ψ(v) + ‖v − w‖² / (2 step)."""
    if group["l1"]:
        weights.copy_(functional.softshrink(weights, step * group["l1"]))
    return weights.div_(1 + step * group["l2"]) if group["l2"] else weights


def shortest_subgradient(gradient: Tensor, weights: Tensor, group: Group) -> Tensor:
    """Of the loss plus ψ. It vanishes at the optimum, even where weights rest at zero."""
    whole = gradient + subgradient(weights, group)
    if not group["l1"]:
        return whole
    return torch.where(weights == 0, functional.softshrink(whole, group["l1"]), whole)
