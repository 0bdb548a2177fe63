"""Muon: orthogonalised momentum for hidden matrices, and Adam for the rest."""

import math
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from noisebatch.errors import FRACTION, NOT_NEGATIVE, InputError, whole_from
from noisebatch.optim.adamw import AdamLike
from noisebatch.optim.base import Batches, can_fuse
from noisebatch.optim.penalty import Group
from noisebatch.optim.source import Closure
from noisebatch.tensors.norms import norm
from noisebatch.tensors.orthogonal import orthogonalized

# Adam's rate over `lr`: for a matrix in units of its RMS, and for a bias or a norm.
OUTER, VECTOR = 5.0, 0.25
SMALLEST_SCALE = 0.1  # of torch's own start for a layer; weights that start at zero must move too


class Muon(AdamLike):
    """Muon (Jordan et al. 2024) for a whole model. A step's size is relative to the first weights.

    Hidden matrices and convolutions take orthogonalised Nesterov steps, whose RMS is `lr` times
    that of the weights as they are now. The last layer and embeddings take Adam's steps of about
    that size, and biases and norms take them at a rate of `lr` / 4.

    >>> model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> [group["orthogonal"] for group in Muon(model, lr=0.02).param_groups]
    [True, False, False]

    Args:
        weight_decay: each step shrinks the matrices by `lr` times this.
        betas, eps: Adam's.
        block: a matrix is orthogonalised in parts of at most so many rows; None for whole.
        groups: the parameters to train, or groups of them, if not all of the model's.
    """

    takes_model = True

    def __init__(
        self,
        model: nn.Module,
        lr: float = 0.02,
        momentum: float = 0.85,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        block: int | None = 128,
        groups: ParamsT | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError("Muon takes the model itself, to tell which matrices are hidden")
        NOT_NEGATIVE.check(lr=lr, weight_decay=weight_decay, eps=eps)
        FRACTION.check(momentum=momentum, beta1=betas[0], beta2=betas[1])
        whole_from(1).check(block=1 if block is None else block)
        settings = {"momentum": momentum, "betas": tuple(betas), "eps": eps, "block": block}
        settings |= {"lr": lr, "weight_decay": weight_decay, "l2": 0.0, "l1": 0.0}
        self._outer = _outer_matrices(model)
        super().__init__(model.parameters() if groups is None else groups, settings)

    @classmethod
    def for_run(cls, params: ParamsT, batches: Batches, **options: Any) -> Self:
        return super().for_run(options.pop("model"), batches, groups=params, **options)

    def add_param_group(self, param_group: Group) -> None:
        """Each matrix gets a group, whose `scale` is its own."""
        given = param_group["params"]
        parameters = [given] if isinstance(given, Tensor) else list(given)
        for own in _by_kind(parameters, getattr(self, "_outer", set())):
            super().add_param_group(param_group | own)

    def step(self, closure: Closure | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        with torch.no_grad():
            for group in self.param_groups:
                if not (moving := [p for p in group["params"] if p.grad is not None]):
                    continue
                if group["weight_decay"] and group["decays"]:
                    moving[0].mul_(1 - group["lr"] * group["weight_decay"])
                if group["orthogonal"]:
                    self._orthogonal_step(moving[0], group)
                else:
                    self._adam_step(moving, group)
        return loss

    def _orthogonal_step(self, weight: Any, group: Group) -> None:
        gradient, state, kept = weight.grad.to_dense(), self.state[weight], group["momentum"]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        ahead = gradient.lerp(state["momentum_buffer"].lerp_(gradient, 1 - kept), kept).flatten(1)
        # An orthogonal matrix has an RMS of 1 over the root of its longer side.
        length = group["lr"] * group["scale"] * math.sqrt(max(ahead.shape))
        weight.sub_(
            orthogonalized(ahead, group["block"]).unflatten(1, weight.shape[1:]), alpha=length
        )

    def _adam_step(self, weights: list[Any], group: Group) -> None:
        for weight in weights:
            if not (state := self.state[weight]):
                state["step"] = torch.zeros((), device=weight.device)
                state["exp_avg"], state["exp_avg_sq"] = map(torch.zeros_like, (weight, weight))
        steps, means, squares = (
            [self.state[p][name] for p in weights] for name in ("step", "exp_avg", "exp_avg_sq")
        )
        fused = all(map(can_fuse, weights, means, strict=True))
        steps = [step.to(p.device) for step, p in zip(steps, weights, strict=True)]
        adam(
            weights, [p.grad.to_dense() for p in weights], means, squares, [], steps,
            foreach=False, fused=fused, amsgrad=False, beta1=group["betas"][0],
            beta2=group["betas"][1], lr=group["lr"] * group["scale"], weight_decay=0.0,
            eps=group["eps"], maximize=False, has_complex=any(p.is_complex() for p in weights),
        )  # fmt: skip
        for weight, step in zip(weights, steps, strict=True):
            self.state[weight]["step"] = step


def _outer_matrices(model: nn.Module) -> set[Tensor]:
    """Embeddings and the last layer, whose rows belong to one token or one class each."""
    modules = list(model.modules())
    tables = {m.weight for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    layers = [own for m in modules for own in m.parameters(recurse=False) if own.ndim > 1]
    return tables | set(layers[-1:])


def _by_kind(parameters: list[Tensor], outer: set[Tensor]) -> Iterator[Group]:
    vectors = []
    for weight in parameters:
        if weight.ndim < 2 or not weight.numel():
            vectors.append(weight)
            continue
        usual = (3 * weight[0].numel()) ** -0.5
        scale = max(
            norm(weight.detach()).item() / math.sqrt(weight.numel()), SMALLEST_SCALE * usual
        )
        is_hidden = 1 < len(weight) < weight.numel() and weight not in outer
        if is_hidden and not weight.is_complex():
            yield {"params": [weight], "orthogonal": True, "decays": True, "scale": scale}
        else:
            yield {
                "params": [weight],
                "orthogonal": False,
                "decays": True,
                "scale": scale * OUTER,
            }
    if vectors:
        yield {"params": vectors, "orthogonal": False, "decays": False, "scale": VECTOR}
