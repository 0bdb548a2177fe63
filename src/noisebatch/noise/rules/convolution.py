"""Convolutions: the ordinary weight gradient, taken one micro-batch at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from noisebatch.noise.rules.base import Arguments, Call, Rule, channel_sums, named, serves
from noisebatch.noise.shares import Shares, Stacked, formed, is_one_block
from noisebatch.tensors.device import on_host
from noisebatch.tensors.norms import wide_sum, widen

# Below this many products in a micro-batch, a CPU call costs more than its arithmetic.
SMALL_CALL = 1 << 19
# From this many output channels, a CPU multiplies patches faster than it convolves.
WIDE, MOST_PATCHES = 64, 1 << 24  # the second is in numbers
MEAN_SAMPLE = 32  # examples
_BACKWARD = torch.ops.aten.convolution_backward.default
_COMMON = named("input weight bias", stride=1, padding=0)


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
        given, grads = call.arguments, call.stacked(call.grads)
        if "weight" not in wanted:
            return {"bias": Stacked(channel_sums(grads))}
        inputs, weight, count = call.stacked(given["input"]), wanted["weight"], len(call.split)
        kernel = self.kernel(given, inputs, grads)
        if not ("bias" in wanted or call.feeds_batch_norm):
            return {"weight": formed(kernel.weight_grads, count, weight)}
        is_fused = "bias" in wanted and kernel.gives_sums and kernel.grads is grads
        if is_fused and is_one_block(count, weight):
            stacked, sums = kernel.one_by_one(slice(0, count), with_sums=True)
            block: Callable[[slice], Tensor] = stacked.__getitem__
        else:
            block, sums = kernel.weight_grads, channel_sums(grads)
        if call.feeds_batch_norm and kernel.grads is grads:
            block = _centred(block, sums, _input_means(inputs, weight, given["groups"]))
        return {"weight": formed(block, count, weight), "bias": Stacked(sums)}

    def kernel(self, given: Arguments, inputs: Tensor, grads: Tensor) -> _Kernel:
        return _Kernel(given, inputs, grads)


@serves(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
class TransposedConvolution(Convolution):
    signature = _COMMON | {"output_padding": 0, "groups": 1, "dilation": 1}

    def kernel(self, given: Arguments, inputs: Tensor, grads: Tensor) -> _Kernel:
        """It is the adjoint of a convolution with the same weight."""
        return _Kernel(given, grads, inputs)

    def supports(self, arguments: Arguments) -> bool:
        extra, stride = (
            _per_axis(arguments[n], arguments["weight"]) for n in ("output_padding", "stride")
        )
        return all(e < s for e, s in zip(extra, stride, strict=True))


class _Kernel:
    """Weight gradients from tensors shaped (micro-batches, rows, channels, *space)."""

    def __init__(self, given: Arguments, inputs: Tensor, grads: Tensor) -> None:
        weight = given["weight"].detach()
        self.weight = weight if weight.dtype == grads.dtype else weight.to(grads.dtype)
        self.grads, self.groups = grads, given["groups"]
        self.stride = _per_axis(given["stride"], weight)
        self.dilation = _per_axis(given["dilation"], weight)
        self.inputs, self.padding = _padded(inputs, given["padding"], weight, self.dilation)
        self.is_dense = weight.shape[2:].numel() == self.groups == 1 and not any(self.padding)
        products = grads.shape[1] * grads.shape[3:].numel() * weight.numel()
        self.is_large = on_host(grads) and products >= SMALL_CALL and not self.is_dense
        self.suits_patches = self.is_large and self._suits_patches()
        self.gives_sums = self.is_large and grads.element_size() >= 4 and not self.suits_patches

    def _suits_patches(self) -> bool:
        weight, grads = self.weight, self.grads
        is_plain = weight.ndim == 4 and self.groups == max(self.dilation) == 1
        has_channels_last = self.inputs.stride(2) == grads.stride(2) == weight.stride(1) == 1
        numbers = grads.numel() // len(weight) * weight.shape[1:].numel()
        is_cheap = len(weight) >= WIDE and numbers <= MOST_PATCHES and grads.element_size() >= 4
        return is_plain and has_channels_last and is_cheap

    def weight_grads(self, which: slice) -> Tensor:
        if self.suits_patches:
            return self._from_patches(self.inputs[which], self.grads[which])
        if self.is_large:
            return self.one_by_one(which)[0]
        inputs, grads = self.inputs[which], self.grads[which]
        stacked = (
            self._as_products(inputs, grads) if self.is_dense else self._as_groups(inputs, grads)
        )
        return stacked.view(-1, *self.weight.shape)

    def one_by_one(self, which: slice, with_sums: bool = False) -> tuple[Tensor, Any]:
        """The weight's gradients and, if asked for, the bias's."""
        weight, pieces = (
            self.weight,
            zip(self.inputs[which].unbind(), self.grads[which].unbind(), strict=True),
        )
        parts, sums = zip(*(self._call(x, d, weight, 1, with_sums) for x, d in pieces), strict=True)
        if weight.is_contiguous():
            stacked = torch.stack(parts)
        else:  # in the weight's memory order, so that nothing is transposed
            stacked = torch.stack([part.movedim(1, -1) for part in parts]).movedim(-1, 2)
        return stacked, torch.stack(sums) if with_sums else None

    def _from_patches(self, inputs: Tensor, grads: Tensor) -> Tensor:
        """A dense layer on the patch that each output position sees."""
        (_, channels, height, width), (down, across) = self.weight.shape, self.stride
        top, left = self.padding
        lines = functional.pad(inputs.movedim(2, -1), (0, 0, left, left, top, top)).flatten(3)
        patches = lines.unfold(3, width * channels, across * channels).unfold(2, height, down).mT
        rows = grads.movedim(2, -1).flatten(1, 3)
        products = torch.bmm(rows.mT, patches.reshape(*rows.shape[:2], -1))
        return products.view(*products.shape[:2], height, width, channels).movedim(-1, 2)

    def _as_groups(self, inputs: Tensor, grads: Tensor) -> Tensor:
        """One grouped convolution, with each micro-batch as a group of channels."""
        copies, weight = inputs.shape[0], self.weight
        shape = (copies * weight.shape[0], *weight.shape[1:])
        like = weight.new_empty_strided(shape, (weight.shape[1:].numel(), *weight.stride()[1:]))
        return self._call(_side_by_side(inputs), _side_by_side(grads), like, copies, False)[0]

    def _as_products(self, inputs: Tensor, grads: Tensor) -> Tensor:
        """A kernel of one position is a dense layer."""
        if max(self.stride) > 1:
            inputs = inputs[(slice(None),) * 3 + tuple(slice(None, None, n) for n in self.stride)]
        is_transposed = inputs.stride(2) > 1 and grads.stride(2) > 1
        if is_transposed and inputs.shape[2] <= grads.shape[3:].numel():
            # A product for each example is then smaller than a copy with the channels last.
            return wide_sum(grads.flatten(3) @ inputs.flatten(3).mT, 1)
        left, right = (each.movedim(2, -1).flatten(1, -2) for each in (grads, inputs))
        return torch.bmm(left.mT, right)

    def _call(
        self, inputs: Tensor, grads: Tensor, weight: Tensor, copies: int, with_sums: bool
    ) -> tuple[Tensor, Tensor]:
        _, for_weight, for_bias = _BACKWARD(
            grads, inputs, weight, weight.shape[:1], self.stride, self.padding, self.dilation,
            False, [0] * len(self.stride), self.groups * copies, (False, True, with_sums),
        )  # fmt: skip
        return for_weight, for_bias


def _per_axis(value: Any, weight: Tensor) -> list[int]:
    values = list(value) if isinstance(value, tuple | list) else [value]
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
    means: Tensor = widen(inputs[: max(1, MEAN_SAMPLE // inputs.shape[1])]).mean(
        (0, 1, *range(3, inputs.ndim))
    )
    means = means.view(groups, -1, *[1] * (weight.ndim - 2))
    return means if groups == 1 else means.repeat_interleave(len(weight) // groups, 0)


def _centred(
    block: Callable[[slice], Tensor], sums: Tensor, means: Tensor
) -> Callable[[slice], Tensor]:
    """BatchNorm removes the inputs' mean. The sums add up to zero, so the total is unchanged."""
    sums = (sums - sums.mean(0)).view(*sums.shape, *[1] * (means.ndim - 1))
    return lambda which: widen(block(which)).addcmul_(sums[which], means, value=-1)
