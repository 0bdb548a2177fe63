"""A probe of the loss's curvature along the gradient and along its noise."""

import torch
from torch import Tensor

from noisebatch.batch import Batch
from noisebatch.noise.reading import Curvature
from noisebatch.objective import Objective
from noisebatch.tensors.norms import norm, widen
from noisebatch.tensors.sandbox import gradient_of, sandbox
from noisebatch.tensors.terms import PLAIN, Term

SMALLEST_PART = 2


def probe_curvature(objective: Objective, batch: Batch, population: int | None) -> Curvature | None:
    """Two thirds of the batch give independent gradients a and b, and the last gives H a.

    bᵀHa estimates GᵀHG, and aᵀHa exceeds it by tr(HΣ) over the examples in a. The product is a
    central difference of gradients, so the model needs no second derivative.
    """
    if (size := int(min(objective.ranks.gather(batch.size)[0])) // 3) < SMALLEST_PART:
        return None
    parameters = objective.parameters

    def gradient(third: int, terms: tuple[Term, ...] = PLAIN) -> list[Tensor]:
        objective.backward(batch.rows(slice(third * size, (third + 1) * size)), terms)
        return [widen(gradient_of(parameter)) / objective.scale for parameter in parameters]

    no_autocast = torch.autocast(parameters[0].device.type, enabled=False)
    with sandbox(objective.model), objective.unmeasured(), no_autocast:
        a, b = gradient(0), gradient(1)
        # The cube root balances rounding against the difference's own error.
        reach = torch.finfo(parameters[0].dtype).eps ** (1 / 3) * (1 + _length(parameters))
        step = torch.nan_to_num(reach / _length(a), posinf=0)
        pairs = list(zip(parameters, a, strict=True))
        ends = (
            Term(sign, {p: (p.detach() + sign * step * along).to(p.dtype) for p, along in pairs})
            for sign in (1.0, -1.0)
        )
        bent = [difference / (2 * step) for difference in gradient(2, tuple(ends))]
    products = [_dot(a, a), _dot(b, a), _dot(a, bent), _dot(b, bent)]
    own, crossed, bent_own, bent_crossed = torch.stack(products).tolist()
    examples = size * objective.ranks.count
    variance, bent_variance = examples * (own - crossed), examples * (bent_own - bent_crossed)
    overlap = 1 / population if population else 0  # parts of one pass are slightly opposed
    return Curvature(
        variance,
        crossed + overlap * variance,
        bent_variance,
        bent_crossed + overlap * bent_variance,
    )


def _length(tensors: list[Tensor]) -> Tensor:
    return norm(torch.stack([norm(tensor.detach()) for tensor in tensors]))


def _dot(left: list[Tensor], right: list[Tensor]) -> Tensor:
    return torch.stack([(x * y).sum() for x, y in zip(left, right, strict=True)]).sum()
