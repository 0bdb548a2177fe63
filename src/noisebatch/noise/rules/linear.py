"""Dense layers, on vectors or sequences: a share is DᵀA, output gradients times inputs."""

from typing import Any

import torch
from torch import Tensor, nn

from noisebatch.noise.rules.base import LayerCall, Rule, register
from noisebatch.noise.shares import Shares, outer_products


@register(nn.Linear)
class LinearRule(Rule):
    def row_dims(self, layer: Any, output: Tensor) -> int:
        return output.ndim - 1

    def factors(self, call: LayerCall) -> tuple[Tensor, Tensor]:
        grads = call.micro_batches.stack(call.output_grads)
        inputs = call.micro_batches.stack(call.inputs.to(grads.dtype))
        if call.feeds_batch_norm:
            # BatchNorm removes the inputs' mean. One more row takes it out of each share; these
            # rows add up to zero, so the total is unchanged.
            sums, mean = grads.sum(1, keepdim=True), call.inputs.mean((0, 1)).to(grads.dtype)
            grads = torch.cat([grads, sums.mean(0) - sums], 1)
            inputs = torch.cat([inputs, mean.expand(len(inputs), 1, -1)], 1)
        return grads, inputs

    def weight(self, call: LayerCall) -> Shares:
        return outer_products(*self.factors(call))


@register("transformers.pytorch_utils.Conv1D")
class TransposedLinearRule(LinearRule):
    """GPT-2's dense layer, whose weight is stored as (inputs, outputs)."""

    def weight(self, call: LayerCall) -> Shares:
        return outer_products(*reversed(self.factors(call)))
