"""Embeddings: a share is the output gradients, added into the rows that were looked up."""

from typing import Any

import torch
from torch import Tensor, nn

from noisebatch.noise.rules.base import LayerCall, Rule, register
from noisebatch.noise.shares import Shares, formed
from noisebatch.tensors.norms import row_norms, widen


@register(nn.Embedding)
class EmbeddingRule(Rule):
    def supports(self, layer: Any) -> bool:
        return not (layer.sparse or layer.scale_grad_by_freq)

    def row_dims(self, layer: Any, output: Tensor) -> int:
        return output.ndim - 1

    def weight(self, call: LayerCall) -> Shares:
        ids = call.micro_batches.stack(call.inputs).long()
        grads = call.micro_batches.stack(widen(call.output_grads))
        if call.layer.padding_idx is not None:
            grads = grads.masked_fill((ids == call.layer.padding_idx)[..., None], 0)
        vocabulary = call.layer.num_embeddings
        shares = LookedUpRows(ids, grads, vocabulary)
        if vocabulary <= ids.shape[1]:
            return formed(shares.block, len(ids), call.layer.weight.numel())
        return shares


class LookedUpRows:
    """Shares of a large table, squared at the cost of the rows that they touch."""

    def __init__(self, ids: Tensor, grads: Tensor, vocabulary: int) -> None:
        self.ids, self.grads, self.vocabulary = ids, grads, vocabulary

    def block(self, which: slice) -> Tensor:
        return _add_rows(self.ids[which], self.grads[which], self.vocabulary)

    def total(self) -> Tensor:
        ids, grads = self.ids.reshape(1, -1), self.grads.flatten(0, 1)[None]
        return _add_rows(ids, grads, self.vocabulary)[0]

    def norms(self) -> Tensor:
        # Equal ids get the same slot. Unlike `unique`, this does not wait for a GPU.
        ids = self.ids.contiguous()
        slots = torch.searchsorted(ids.sort(1).values, ids)
        return row_norms(_add_rows(slots, self.grads, ids.shape[1]))


def _add_rows(ids: Tensor, grads: Tensor, height: int) -> Tensor:
    count, _, width = grads.shape
    rows = ids + height * torch.arange(count, device=ids.device)[:, None]
    tables = grads.new_zeros(count * height, width)
    return tables.index_add_(0, rows.flatten(), grads.flatten(0, 1)).view(count, height, width)
