"""Norms: the weight's share is Σ (output gradient ∘ normalized input)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from noisebatch.noise.rules.base import Arguments, Call, Rule, channel_sums, named, serves
from noisebatch.noise.shares import Shares, Stacked
from noisebatch.tensors.device import on_host
from noisebatch.tensors.norms import wide_sum, widen
from noisebatch.tensors.private import kept_statistics

SMALL_MICRO_BATCH = 1 << 14  # below this many numbers, a call costs more than its arithmetic


@serves(functional.layer_norm, torch.layer_norm)
class LayerNorm(Rule):
    signature = named("input normalized_shape weight bias eps cudnn_enable", eps=1e-5)

    def row_dims(self, arguments: Arguments, output: Tensor) -> int:
        return output.ndim - len(arguments["normalized_shape"])

    def normalize(self, given: Arguments) -> Tensor:
        inputs = widen(given["input"])
        return functional.layer_norm(inputs, given["normalized_shape"], eps=given["eps"])

    def keep(self, output: Tensor) -> Any:
        return kept_statistics(output)

    def shares(self, call: Call, wanted: Mapping[str, Tensor]) -> dict[str, Shares]:
        inputs, weight = call.arguments["input"], wanted.get("weight")
        if call.kept and weight is not None and _suits_own_kernel(call, inputs, weight):
            # The layer's own kernel gives both sums in one sweep, with nothing written between.
            pieces = zip(*map(call.stacked, (call.grads, inputs, *call.kept)), strict=True)
            parts = [
                torch.ops.aten.native_layer_norm_backward.default(
                    d, x, weight.shape, mean, inverse, weight, weight, (False, True, True)
                )[1:]
                for d, x, mean, inverse in pieces
            ]
            products, sums = map(torch.stack, zip(*parts, strict=True))
            return {"weight": Stacked(products), "bias": Stacked(sums)}
        rows = {"bias": call.grads}
        if weight is not None:
            rows["weight"] = self.normalize(call.arguments).mul_(call.grads)
        return {name: Stacked(wide_sum(call.stacked(rows[name]), 1)) for name in wanted}


@serves(functional.rms_norm, torch.rms_norm)
class RMSNorm(LayerNorm):
    signature = named("input normalized_shape weight eps")
    weights = ("weight",)

    def normalize(self, given: Arguments) -> Tensor:
        shape = given["normalized_shape"]
        return widen(functional.rms_norm(given["input"], shape, eps=given["eps"]))


@serves(functional.group_norm)
class GroupNorm(Rule):
    """And the base of all that have one weight and one bias for each channel."""

    signature = named("input num_groups weight bias eps")

    def row_dims(self, arguments: Arguments, output: Tensor) -> int:
        return 1

    def normalize(self, given: Arguments) -> Tensor:
        return functional.group_norm(widen(given["input"]), given["num_groups"], eps=given["eps"])

    def shares(self, call: Call, wanted: Mapping[str, Tensor]) -> dict[str, Shares]:
        rows = {"bias": call.grads}
        if "weight" in wanted:
            rows["weight"] = self.normalize(call.arguments).mul_(call.grads)
        return {n: Stacked(channel_sums(call.stacked(rows[n]))) for n in wanted}


@serves(functional.instance_norm)
class InstanceNorm(GroupNorm):
    signature = named("input running_mean running_var weight bias use_input_stats momentum eps")

    def normalize(self, given: Arguments) -> Tensor:
        if given["use_input_stats"]:
            return functional.instance_norm(widen(given["input"]), eps=given["eps"])
        return _by_running_statistics(given)


@serves(functional.batch_norm)
class BatchNorm(GroupNorm):
    signature = named("input running_mean running_var weight bias training momentum eps")

    def normalize(self, given: Arguments) -> Tensor:
        if given["training"]:
            inputs = widen(given["input"])
            return functional.batch_norm(inputs, None, None, training=True, eps=given["eps"])
        return _by_running_statistics(given)

    def keep(self, output: Tensor) -> Any:
        return kept_statistics(output)

    def shares(self, call: Call, wanted: Mapping[str, Tensor]) -> dict[str, Shares]:
        if call.kept is None or "weight" not in wanted:
            return super().shares(call, wanted)
        mean, inverse_deviation = call.kept
        inputs, grads = call.stacked(call.arguments["input"]), call.stacked(call.grads)
        if _suits_own_kernel(call, inputs, wanted["weight"]):
            # The layer's own kernel gives both sums in one sweep, with nothing written between.
            weight = wanted["weight"]
            parts = [
                torch.ops.aten.native_batch_norm_backward.default(
                    d, x, weight, None, None, mean, inverse_deviation, True, 0, (False, True, True)
                )[1:]
                for x, d in zip(inputs.unbind(), grads.unbind(), strict=True)
            ]
            products, sums = map(torch.stack, zip(*parts, strict=True))
        else:
            sums = channel_sums(grads)
            products = channel_sums(widen(inputs) * grads)
            products.addcmul_(mean, sums, value=-1).mul_(inverse_deviation)
        return {"weight": Stacked(products), "bias": Stacked(sums)}


def _suits_own_kernel(call: Call, inputs: Tensor, weight: Tensor) -> bool:
    is_wide = inputs.dtype == weight.dtype and inputs.element_size() >= 4
    return on_host(inputs) and is_wide and inputs.numel() >= SMALL_MICRO_BATCH * len(call.split)


def _by_running_statistics(given: Arguments) -> Tensor:
    mean, variance = widen(given["running_mean"]), widen(given["running_var"])
    return functional.batch_norm(widen(given["input"]), mean, variance, eps=given["eps"])
