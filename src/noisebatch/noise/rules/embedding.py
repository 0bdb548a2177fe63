"""Tables: a share is the output gradients, added into the rows that were looked up."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from noisebatch.noise.layout.axes import Bins
from noisebatch.noise.rules.base import Arguments, Call, Rule, named, serves
from noisebatch.noise.shares import LookedUpRows, Shares, formed
from noisebatch.tensors.norms import widen


@serves(functional.embedding)
class Embedding(Rule):
    signature = named("input weight padding_idx max_norm norm_type scale_grad_by_freq sparse")
    weights = ("weight",)

    def replaces(self, arguments: Arguments) -> bool:
        return not arguments.get("sparse")

    def supports(self, arguments: Arguments) -> bool:
        return not arguments["scale_grad_by_freq"]

    def row_dims(self, arguments: Arguments, output: Tensor) -> int:
        return output.ndim - 1

    def shares(self, call: Call, wanted: Mapping[str, Tensor]) -> dict[str, Shares]:
        ids, grads = call.stacked(call.arguments["input"]), call.stacked(widen(call.grads))
        return _looked_up(ids, grads, wanted["weight"], call.arguments["padding_idx"])


@serves(Tensor.__getitem__)
class Lookup(Embedding):
    """`table[ids]`."""

    signature = named("weight input padding_idx")

    def supports(self, arguments: Arguments) -> bool:
        ids = arguments["input"]
        is_index = isinstance(ids, Tensor) and ids.dtype in (torch.long, torch.int)
        return is_index and arguments["weight"].ndim == 2

    def save(self, arguments: Arguments, output: Tensor) -> Tensor:
        ids: Tensor = arguments["input"]
        return ids.to(output.device) % len(arguments["weight"])


@serves(functional.embedding_bag)
class EmbeddingBag(Embedding):
    signature = named(
        "input weight offsets max_norm norm_type scale_grad_by_freq mode "
        "sparse per_sample_weights include_last_offset padding_idx"
    )

    def replaces(self, arguments: Arguments) -> bool:
        return False

    def supports(self, arguments: Arguments) -> bool:
        return super().supports(arguments) and arguments["mode"] != "max"

    def shares(self, call: Call, wanted: Mapping[str, Tensor]) -> dict[str, Shares]:
        given, weight = call.arguments, wanted["weight"]
        ids, grads = given["input"].flatten(), widen(call.grads)
        positions = torch.arange(len(ids), device=ids.device)
        if given["input"].ndim == 2:
            bags = positions // given["input"].shape[1]
        else:
            bags = torch.bucketize(positions, given["offsets"], right=True) - 1
        counted = bags < len(grads)  # a last offset may leave some out
        if given["padding_idx"] is not None:
            counted &= ids != given["padding_idx"] % len(weight)
        bags, factors = bags.clamp_(max=len(grads) - 1), counted.to(grads.dtype)
        if given["mode"] == "mean":
            factors /= (
                factors.new_zeros(len(grads)).index_add_(0, bags, factors).clamp_(min=1)[bags]
            )
        elif given["per_sample_weights"] is not None:
            factors *= given["per_sample_weights"].flatten()
        bins = Bins(call.owners[bags], call.split)
        rows = bins.arrange(grads[bags].mul_(factors[:, None]), 1)
        return _looked_up(bins.arrange(ids, 1), rows, weight, None)


def _looked_up(ids: Tensor, grads: Tensor, table: Tensor, padding: int | None) -> dict[str, Shares]:
    if padding is not None:
        grads = grads * (ids != padding % len(table))[..., None]
    shares = LookedUpRows(ids.long(), grads, len(table))
    is_small = len(table) <= ids.shape[1]
    return {"weight": formed(shares.block, len(ids), table) if is_small else shares}
