"""Every private attribute of torch that noisebatch uses, and a check that they still work."""

import sys
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from noisebatch.errors import NoisebatchError

BatchNorm = nn.modules.batchnorm._BatchNorm
divide_each_ = torch._foreach_div_
# A module's own, as the live tables that its `forward` reads.
own_parameters, own_buffers = attrgetter("_parameters"), attrgetter("_buffers")


def replace_buffers(module: nn.Module, buffers: dict[str, Any]) -> None:
    vars(module)["_buffers"] = buffers


def convolves_plainly(layer: Any) -> bool:
    return bool(type(layer)._conv_forward.__module__ == nn.Conv2d.__module__)


def explicit_padding(layer: Any) -> list[int]:
    """A convolution's padding, as `functional.pad` takes it."""
    return list(layer._reversed_padding_repeated_twice)


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def unscales_in_its_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a GradScaler leaves `.grad` scaled for this optimizer."""
    declared = getattr(optimizer, "_step_supports_amp_scaling", False)
    return bool(declared or optimizer.defaults.get("fused"))


def batch_statistics(output: Tensor) -> list[Any] | None:
    """A BatchNorm's mean and inverse deviation, where autograd holds them as plain tensors."""
    node: Any = output.grad_fn
    if node is None or node.name() != "NativeBatchNormBackward0" or not node._saved_training:
        return None
    saved = (node._raw_saved_result1, node._raw_saved_result2)
    kept = [getattr(each, "data", None) for each in saved]
    plain = all(isinstance(t, Tensor) and t.shape == output.shape[1:2] for t in kept)
    return kept if plain else None


@cache
def check_private_names() -> None:
    """Raise unless this torch has them all. A renamed one could otherwise give wrong readings."""
    try:
        layer, marker = nn.Conv1d(1, 1, 3, padding=2, device="meta"), torch.empty(0)
        own_parameters(layer)["bias"] = marker
        replace_buffers(layer, own_buffers(layer) | {"extra": marker})
        sound = layer.bias is layer.extra is marker and explicit_padding(layer) == [2, 2]
        if sound and convolves_plainly(layer):
            return
    except AttributeError:
        pass
    raise NoisebatchError(
        f"noisebatch cannot measure with torch {torch.__version__}, whose internals have changed; "
        "upgrade noisebatch, or use an earlier torch"
    )
