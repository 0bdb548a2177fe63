"""Convolutions: the ordinary weight gradient, taken one micro-batch at a time."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from noisebatch.noise.rules.base import LayerCall, Rule, register
from noisebatch.noise.shares import Shares, Stacked, formed
from noisebatch.tensors.norms import widen
from noisebatch.tensors.private import convolves_plainly, explicit_padding

# Below this many products in a micro-batch, a CPU call costs more than its arithmetic.
SMALL_CALL = 1 << 19
MEAN_SAMPLE = 32  # examples


@register(nn.Conv1d, nn.Conv2d, nn.Conv3d)
class ConvolutionRule(Rule):
    def supports(self, layer: Any) -> bool:
        return convolves_plainly(layer)

    def row_dims(self, layer: Any, output: Tensor) -> int:
        return output.ndim - len(layer.kernel_size) - 1

    def weight(self, call: LayerCall) -> Shares:
        layer, split, grads = call.layer, call.micro_batches, call.output_grads
        inputs, padding = _padded(layer, call.inputs.to(grads.dtype))
        weight = layer.weight.detach().to(grads.dtype)
        rows = split.size * grads.shape[1]

        def weight_grad(inputs: Tensor, grads: Tensor, weight: Tensor, copies: int) -> Tensor:
            result: Tensor = torch.ops.aten.convolution_backward.default(
                grads, inputs, weight, None, layer.stride, padding, layer.dilation,
                False, layer.output_padding, layer.groups * copies, (False, True, False),
            )[1]  # fmt: skip
            return result

        def one_by_one(block: slice) -> Tensor:
            pieces = (tensor.flatten(0, 1).split(rows)[block] for tensor in (inputs, grads))
            parts = [weight_grad(x, d, weight, 1) for x, d in zip(*pieces, strict=True)]
            # Stacked in the weight's memory order, so that nothing is transposed.
            order = sorted(range(weight.ndim), key=weight.stride, reverse=True)
            stacked = torch.stack([part.permute(order) for part in parts])
            return stacked.movedim(tuple(range(1, stacked.ndim)), tuple(i + 1 for i in order))

        def as_groups(block: slice) -> Tensor:
            """One grouped convolution, with each micro-batch as a group of channels."""
            copies = block.stop - block.start
            wide = [_side_by_side(split.stack(tensor)[block]) for tensor in (inputs, grads)]
            shape = (copies * len(weight), *weight.shape[1:])
            like = weight.new_empty_strided(shape, (weight[0].numel(), *weight.stride()[1:]))
            return weight_grad(wide[0], wide[1], like, copies).view(copies, *weight.shape)

        def as_products(block: slice) -> Tensor:
            """A kernel of one position is a dense layer."""
            strided = [slice(None)] * 3 + [slice(None, None, step) for step in layer.stride]
            kept = inputs[tuple(strided)]
            left, right = (
                split.stack(t.movedim(2, -1))[block].flatten(1, -2) for t in (grads, kept)
            )
            return torch.bmm(left.mT, right).view(-1, *weight.shape)

        positions = rows * grads.shape[3:].numel()
        if weight.shape[2:].numel() == layer.groups == 1 and not any(padding):
            block = as_products
        elif grads.is_cpu and positions * weight.numel() >= SMALL_CALL:
            block = one_by_one
        else:
            block = as_groups
        if not call.feeds_batch_norm:
            return formed(block, len(split), weight.numel())
        sums, means = call.grad_sums, _input_means(call)
        # BatchNorm removes the inputs' mean. The sums add up to zero, so the total is unchanged.
        sums = (sums - sums.mean(0)).view(*sums.shape, *[1] * (weight.ndim - 1))
        return formed(
            lambda i: widen(block(i)).addcmul_(sums[i], means, value=-1),
            len(split),
            weight.numel(),
        )

    def bias(self, call: LayerCall) -> Shares:
        return Stacked(call.grad_sums)


def _side_by_side(stacked: Tensor) -> Tensor:
    """(micro-batches, rows, channels, *space) → (rows, all their channels, *space)."""
    if stacked.stride(2) == 1:  # channels last stays so
        return stacked.movedim((0, 2), (-2, -1)).flatten(-2).movedim(-1, 1)
    return stacked.transpose(0, 1).flatten(1, 2)


def _padded(layer: Any, inputs: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """The inputs and the zero padding that the convolution proper sees."""
    if layer.padding_mode == "zeros" and not isinstance(layer.padding, str):
        return inputs, layer.padding
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    padded = functional.pad(inputs.flatten(0, 1), explicit_padding(layer), mode)
    return padded.unflatten(0, inputs.shape[:2]), (0,) * len(layer.kernel_size)


def _input_means(call: LayerCall) -> Tensor:
    """Each input channel's mean over a sample, shaped to broadcast over the weight."""
    layer, inputs = call.layer, call.inputs[:MEAN_SAMPLE]
    means: Tensor = widen(inputs).mean((0, 1, *range(3, inputs.ndim)))
    if layer.groups == 1:
        return means.view(-1, *[1] * len(layer.kernel_size))
    means = means.view(layer.groups, -1).repeat_interleave(layer.out_channels // layer.groups, 0)
    return means.view(*means.shape, *[1] * len(layer.kernel_size))
