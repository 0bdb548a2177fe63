"""Convolutions: the ordinary weight gradient, taken one micro-batch at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from noisebatch.noise.rules.base import Arguments, Call, Rule, channel_sums, serves
from noisebatch.noise.shares import Shares, Stacked, formed
from noisebatch.tensors.norms import widen
from noisebatch.tensors.partition import Partition

# Below this many products in a micro-batch, a CPU call costs more than its arithmetic.
SMALL_CALL = 1 << 19
MEAN_SAMPLE = 32  # examples
_COMMON = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0}


@serves(torch.conv1d, torch.conv2d, torch.conv3d)
class Convolution(Rule):
    signature = _COMMON | {"dilation": 1, "groups": 1}

    def replaces(self, arguments: Arguments) -> bool:
        return True

    def save(self, arguments: Arguments, output: Tensor) -> Tensor:
        inputs: Tensor = arguments["input"]
        return inputs.to(output.dtype)

    def row_dims(self, arguments: Arguments, output: Tensor) -> int:
        return int(output.ndim - arguments["weight"].ndim + 1)

    def shares(self, call: Call, wanted: Mapping[str, Tensor]) -> dict[str, Shares]:
        given, split, grads = call.arguments, call.groups, call.arranged(call.grads)
        shares: dict[str, Shares] = {}
        if "bias" in wanted or call.feeds_batch_norm:
            shares["bias"] = Stacked(sums := channel_sums(grads, split))
        if "weight" in wanted:
            inputs, weight = call.arranged(given["input"]), wanted["weight"]
            block = self.weight_grads(given, inputs, grads, split)
            if call.feeds_batch_norm and "output_padding" not in given:
                block = _centred(block, sums, _input_means(inputs, weight, given["groups"]))
            shares["weight"] = formed(block, len(split), weight.numel())
        return shares

    def weight_grads(
        self, given: Arguments, inputs: Tensor, grads: Tensor, split: Partition
    ) -> Callable[[slice], Tensor]:
        weight, groups = given["weight"].detach().to(grads.dtype), given["groups"]
        stride, dilation = (_per_axis(given[name], weight) for name in ("stride", "dilation"))
        inputs, padding = _padded(inputs, given["padding"], weight, dilation)
        rows, unpadded = split.size * grads.shape[1], [0] * len(stride)

        def weight_grad(inputs: Tensor, grads: Tensor, weight: Tensor, copies: int) -> Tensor:
            result: Tensor = torch.ops.aten.convolution_backward.default(
                grads, inputs, weight, None, stride, padding, dilation,
                False, unpadded, groups * copies, (False, True, False),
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
            kept = inputs[(..., *(slice(None, None, step) for step in stride))]
            per_example = len(kept) * weight.numel() <= grads.numel()
            if per_example and kept.stride(2) > 1 and grads.stride(2) > 1:  # spares a transpose
                some = slice(block.start * split.size, block.stop * split.size)
                left, right = (t[some].flatten(0, 1).flatten(2) for t in (grads, kept))
                products = torch.bmm(left, right.mT).unflatten(0, (-1, grads.shape[1]))
                stacked = Partition(len(products), split.size).stack(widen(products))
                return stacked.sum(1).view(-1, *weight.shape)
            left, right = (
                split.stack(t.movedim(2, -1))[block].flatten(1, -2) for t in (grads, kept)
            )
            return torch.bmm(left.mT, right).view(-1, *weight.shape)

        if weight.shape[2:].numel() == groups == 1 and not any(padding):
            return as_products
        products = rows * grads.shape[3:].numel() * weight.numel()
        return one_by_one if grads.is_cpu and products >= SMALL_CALL else as_groups


@serves(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
class TransposedConvolution(Convolution):
    signature = _COMMON | {"output_padding": 0, "groups": 1, "dilation": 1}

    def weight_grads(
        self, given: Arguments, inputs: Tensor, grads: Tensor, split: Partition
    ) -> Callable[[slice], Tensor]:
        """It is the adjoint of a convolution with the same weight."""
        return super().weight_grads(given, grads, inputs, split)

    def supports(self, arguments: Arguments) -> bool:
        extra, stride = (
            _per_axis(arguments[n], arguments["weight"]) for n in ("output_padding", "stride")
        )
        return all(e < s for e, s in zip(extra, stride, strict=True))


def _per_axis(value: Any, weight: Tensor) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * (weight.ndim - 2) if len(values) == 1 else values


def _side_by_side(stacked: Tensor) -> Tensor:
    """(micro-batches, rows, channels, *space) → (rows, all their channels, *space)."""
    if stacked.stride(2) == 1:  # channels last stays so
        return stacked.movedim((0, 2), (-2, -1)).flatten(-2).movedim(-1, 1)
    return stacked.transpose(0, 1).flatten(1, 2)


def _padded(
    inputs: Tensor, padding: Any, weight: Tensor, dilation: list[int]
) -> tuple[Tensor, list[int]]:
    """The inputs and the padding on both sides that the convolution proper sees."""
    if padding != "same":
        return inputs, _per_axis(0 if padding == "valid" else padding, weight)
    spans = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
    if any(odd := [extra for span in reversed(spans) for extra in (0, span % 2)]):
        inputs = functional.pad(inputs, odd)
    return inputs, [span // 2 for span in spans]


def _input_means(inputs: Tensor, weight: Tensor, groups: int) -> Tensor:
    """Each input channel's mean over a sample, shaped to broadcast over the weight."""
    means: Tensor = widen(inputs[:MEAN_SAMPLE]).mean((0, 1, *range(3, inputs.ndim)))
    means = means.view(groups, -1, *[1] * (weight.ndim - 2))
    return means if groups == 1 else means.repeat_interleave(len(weight) // groups, 0)


def _centred(
    block: Callable[[slice], Tensor], sums: Tensor, means: Tensor
) -> Callable[[slice], Tensor]:
    """BatchNorm removes the inputs' mean. The sums add up to zero, so the total is unchanged."""
    sums = (sums - sums.mean(0)).view(*sums.shape, *[1] * (means.ndim - 1))
    return lambda which: widen(block(which)).addcmul_(sums[which], means, value=-1)
