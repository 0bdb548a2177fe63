"""Normalization layers: the weight's share is Σ (output gradient ∘ normalized input)."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from noisebatch.noise.rules.base import LayerCall, Rule, channel_sums, register
from noisebatch.noise.shares import Shares, Stacked
from noisebatch.tensors.norms import widen
from noisebatch.tensors.private import BatchNorm, batch_statistics

SMALL_MICRO_BATCH = 1 << 14  # below this many numbers, a call costs more than its arithmetic


def uses_batch_statistics(layer: nn.Module) -> bool:
    return isinstance(layer, BatchNorm) and (layer.training or layer.running_mean is None)


def couples_examples(model: nn.Module) -> bool:
    """Whether the model normalises over its batch."""
    return any(map(uses_batch_statistics, model.modules()))


def freeze_batch_statistics(model: nn.Module) -> None:
    for layer in filter(uses_batch_statistics, model.modules()):
        layer.training = False
        if layer.running_mean is None:
            like = next(model.parameters())
            layer.running_mean = like.new_zeros(layer.num_features)
            layer.running_var = like.new_ones(layer.num_features)


@register(nn.LayerNorm)
class LayerNormRule(Rule):
    def row_dims(self, layer: Any, output: Tensor) -> int:
        return output.ndim - len(layer.normalized_shape)

    def normalize(self, layer: Any, inputs: Tensor) -> Tensor:
        return functional.layer_norm(widen(inputs), layer.normalized_shape, eps=layer.eps)

    def weight(self, call: LayerCall) -> Shares:
        products = self.normalize(call.layer, call.inputs).mul_(call.output_grads)
        return Stacked(call.micro_batches.stack(products).sum(1))


@register(nn.RMSNorm)
class RMSNormRule(LayerNormRule):
    def normalize(self, layer: Any, inputs: Tensor) -> Tensor:
        return widen(functional.rms_norm(inputs, layer.normalized_shape, eps=layer.eps))


class ChannelNormRule(Rule):
    """Layers with one weight and one bias for each channel."""

    def row_dims(self, layer: Any, output: Tensor) -> int:
        return 1

    @abstractmethod
    def normalize(self, layer: Any, inputs: Tensor) -> Tensor: ...

    def weight(self, call: LayerCall) -> Shares:
        normalized = self.normalize(call.layer, widen(call.inputs).flatten(0, 1))
        products = normalized.unflatten(0, call.inputs.shape[:2]).mul_(call.output_grads)
        return Stacked(channel_sums(products, call.micro_batches))

    def bias(self, call: LayerCall) -> Shares:
        return Stacked(call.grad_sums)


@register(nn.GroupNorm)
class GroupNormRule(ChannelNormRule):
    def normalize(self, layer: Any, inputs: Tensor) -> Tensor:
        return functional.group_norm(inputs, layer.num_groups, eps=layer.eps)


@register(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
class BatchNormRule(ChannelNormRule):
    def normalize(self, layer: Any, inputs: Tensor) -> Tensor:
        if uses_batch_statistics(layer):
            return functional.batch_norm(inputs, None, None, training=True, eps=layer.eps)
        mean, variance = widen(layer.running_mean), widen(layer.running_var)
        return functional.batch_norm(inputs, mean, variance, eps=layer.eps)

    def keep(self, output: Tensor) -> Any:
        return batch_statistics(output)

    def weight(self, call: LayerCall) -> Shares:
        if call.kept is None:
            return super().weight(call)
        mean, inverse_deviation = call.kept
        inputs, grads = (t.flatten(0, 1) for t in (call.inputs, call.output_grads))
        rows, weight = call.micro_batches.size * call.inputs.shape[1], call.layer.weight.detach()
        if inputs.is_cpu and rows * inputs.shape[1:].numel() >= SMALL_MICRO_BATCH:
            # The layer's own kernel gives both sums in one sweep, with nothing written between.
            parts = [
                torch.ops.aten.native_batch_norm_backward.default(
                    d, x, weight, None, None, mean, inverse_deviation, True, 0, (False, True, True)
                )
                for x, d in zip(inputs.split(rows), grads.split(rows), strict=True)
            ]
            call.keep_grad_sums(torch.stack([sums for *_, sums in parts]))
            return Stacked(torch.stack([share for _, share, _ in parts]))
        products = channel_sums(widen(call.inputs) * call.output_grads, call.micro_batches)
        return Stacked((products - mean * call.grad_sums) * inverse_deviation)
