"""Products with a matrix: a share is DᵀA, output gradients times inputs."""

from collections.abc import Mapping
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from noisebatch.noise.layout.axes import Bins
from noisebatch.noise.rules.base import Arguments, Call, Rule, named, serves
from noisebatch.noise.shares import Layered, Shares, Stacked, Transposed, outer_products
from noisebatch.tensors.norms import wide_sum
from noisebatch.tensors.private import grouped_mm


@serves(functional.linear)
class Linear(Rule):
    signature = named("input weight bias")

    def replaces(self, arguments: Arguments) -> bool:
        return True

    def supports(self, arguments: Arguments) -> bool:
        weight, bias = arguments["weight"], arguments.get("bias")
        return weight.ndim == 2 and (bias is None or (bias.ndim == 1 and len(bias) in weight.shape))

    def save(self, arguments: Arguments, output: Tensor) -> Tensor:
        # As the operation itself saves it: where that is a copy, the original may yet be changed.
        inputs: Tensor = arguments["input"]
        return inputs.to(output.dtype).contiguous()

    def row_dims(self, arguments: Arguments, output: Tensor) -> int:
        return output.ndim - 1

    def shares(self, call: Call, wanted: Mapping[str, Tensor]) -> dict[str, Shares]:
        grads = call.stacked(call.grads)
        needs_sums = "bias" in wanted or call.feeds_batch_norm
        sums = wide_sum(grads, 1) if needs_sums else grads
        shares: dict[str, Shares] = {"bias": Stacked(sums)} if needs_sums else {}
        if "weight" in wanted:
            inputs = call.stacked(unarranged := call.arguments["input"])
            if call.feeds_batch_norm:
                # BatchNorm removes the inputs' mean. One more row takes it out of each share;
                # these rows add up to zero, so the total is unchanged.
                mean = unarranged.reshape(-1, inputs.shape[2]).mean(0)
                grads = torch.cat([grads, (sums.mean(0) - sums)[:, None].to(grads.dtype)], 1)
                inputs = torch.cat([inputs, mean.expand(len(inputs), 1, -1)], 1)
            shares["weight"] = _like(wanted["weight"], *self.factors(grads, inputs))
        return shares

    def factors(self, grads: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return grads, inputs


@serves(torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)
class Product(Linear):
    """The weight is stored as (inputs, outputs)."""

    signature = named("input weight")
    weights: tuple[str, ...] = ("weight",)

    def factors(self, grads: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return inputs, grads


@serves(torch.addmm, Tensor.addmm)
class BiasedProduct(Product):
    signature = named("bias input weight")
    weights = ("weight", "bias")

    def bind(self, args: tuple[Tensor, ...], kwargs: Arguments) -> Arguments | None:
        return None if kwargs else super().bind(args, kwargs)  # its `input` is our `bias`


@serves(grouped_mm)
class GroupedProduct(Product):
    """Consecutive rows meet one matrix each, as in a mixture of experts."""

    signature = named("input weight offs bias out_dtype")

    def supports(self, arguments: Arguments) -> bool:
        return (arguments["input"].ndim, arguments["weight"].ndim) == (2, 3)

    def shares(self, call: Call, wanted: Mapping[str, Tensor]) -> dict[str, Shares]:
        owners, inputs, layers = call.owners, call.arguments["input"], []
        flipped = wanted["weight"].stride(1) == 1
        for start, stop in pairwise([0, *call.arguments["offs"].tolist()]):
            bins = Bins(owners[start:stop], call.split)
            factors = [bins.arrange(tensor[start:stop], 1) for tensor in (inputs, call.grads)]
            layers.append(outer_products(*(reversed(factors) if flipped else factors)))
        return {"weight": Transposed(Layered(layers)) if flipped else Layered(layers)}


def _like(weight: Tensor, left: Tensor, right: Tensor) -> Shares:
    """Shares LᵀR, laid out in memory as the weight is."""
    if weight.stride(1) > weight.stride(0):
        return Transposed(outer_products(right, left))
    return outer_products(left, right)
