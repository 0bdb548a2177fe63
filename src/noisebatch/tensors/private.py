"""Every private attribute of torch that noisebatch uses, and a check that they still work."""

import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from noisebatch.errors import NoisebatchError

BatchNorm = nn.modules.batchnorm._BatchNorm
divide_each_ = torch._foreach_div_
_MEAN_REDUCTION = 1


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters, as the live table that its `forward` reads."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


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
    return (
        kept if all(isinstance(t, Tensor) and t.shape == output.shape[1:2] for t in kept) else None
    )


@dataclass(frozen=True)
class CrossEntropyNode:
    """What a cross-entropy mean has saved for the backward pass."""

    node: Any

    @staticmethod
    def all_in(loss: Tensor) -> list["CrossEntropyNode"]:
        """Looks through arithmetic on scalars."""
        found, seen, pending = [], set(), [loss.grad_fn]
        while pending:
            node: Any = pending.pop()
            if node is None or node in seen or any(m.shape for m in node._input_metadata):
                continue
            seen.add(node)
            if node.name().startswith("NllLoss") and node._saved_reduction == _MEAN_REDUCTION:
                found.append(CrossEntropyNode(node))
            else:
                pending.extend(child for child, _ in node.next_functions)
        return found

    def saved(self, name: str) -> Any:
        """`self` (the scores), `target`, `weight` or `total_weight`."""
        return getattr(self.node, f"_saved_{name}")

    @property
    def ignored(self) -> int:
        return int((self.saved("ignore_index") + 2**63) % 2**64 - 2**63)  # stored unsigned


@cache
def check_private_names() -> None:
    """Raise unless this torch has them all. A renamed one could otherwise give wrong readings."""
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
            scores = torch.zeros(2, 3, requires_grad=True)
            loss = nn.functional.cross_entropy(scores, torch.tensor([1, -100]))
            (mean,) = CrossEntropyNode.all_in(2 * loss)
        layer = nn.Conv1d(1, 1, 3, padding=2, device="meta")
        own_parameters(layer)["bias"] = scores
        replace_buffers(layer, own_buffers(layer) | {"extra": scores})
        sound = [
            (mean.ignored, mean.saved("total_weight"), mean.saved("weight")) == (-100, 1, None),
            (mean.saved("self").shape, mean.saved("target").tolist()) == ((2, 3), [1, -100]),
            layer.bias is layer.extra is scores,
            convolves_plainly(layer) and explicit_padding(layer) == [2, 2],
        ]
    except (AttributeError, TypeError, ValueError):
        sound = [False]
    if not all(sound):
        raise NoisebatchError(
            f"noisebatch cannot measure with torch {torch.__version__}, whose internals have "
            "changed; upgrade noisebatch, or use an earlier torch"
        )
