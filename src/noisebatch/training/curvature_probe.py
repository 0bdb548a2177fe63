"""A probe of the loss's curvature along the gradient and along its noise."""

import torch
from torch import Tensor

from noisebatch.data.batch import Batch
from noisebatch.noise.reading import Curvature
from noisebatch.tensors.device import without_tf32
from noisebatch.tensors.norms import total_norm, widen
from noisebatch.tensors.sandbox import gradient_of, sandbox
from noisebatch.tensors.terms import PLAIN, Term
from noisebatch.training.objective import Objective

SMALLEST_PART = 2


def probe_curvature(objective: Objective, batch: Batch, population: int | None) -> Curvature | None:
    """Estimate tr(HΣ) and GᵀHG. None if the batch is too small.

    Two thirds of the batch give independent gradients a and b, and the last gives H a.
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
    with sandbox(objective.model), no_autocast, without_tf32():
        a, b = gradient(0), gradient(1)
        # The cube root balances rounding against the difference's own error.
        reach = torch.finfo(parameters[0].dtype).eps ** (1 / 3) * (1 + total_norm(parameters))
        step = torch.nan_to_num(reach / total_norm(a), posinf=0)
        pairs = list(zip(parameters, a, strict=True))
        ends = (
            Term(sign, {p: (p.detach() + sign * step * along).to(p.dtype) for p, along in pairs})
            for sign in (1.0, -1.0)
        )
        product = [difference / (2 * step) for difference in gradient(2, tuple(ends))]
    # Each estimate of a variance is the excess of a's product with itself over that with b.
    dots = torch.stack([_dot(left, right) for right in (a, product) for left in (a, b)]).tolist()
    overlap = 1 / population if population else 0  # parts of one epoch are slightly opposed
    estimates = []
    for own, crossed in (dots[:2], dots[2:]):
        variance = size * objective.ranks.count * (own - crossed)
        estimates += [variance, crossed + overlap * variance]
    return Curvature(*estimates)


def _dot(left: list[Tensor], right: list[Tensor]) -> Tensor:
    return torch.stack([(x * y).sum() for x, y in zip(left, right, strict=True)]).sum()
