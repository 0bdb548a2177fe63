"""What a rule is, and how a layer finds its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from noisebatch.noise.shares import Shares, Stacked
from noisebatch.tensors.norms import widen
from noisebatch.tensors.partition import Partition
from noisebatch.tensors.private import own_parameters


@dataclass(frozen=True)
class LayerCall:
    """One call of a layer. Both tensors are shaped (examples, rows of each, *features)."""

    layer: Any
    inputs: Tensor
    output_grads: Tensor
    micro_batches: Partition
    kept: Any = None
    feeds_batch_norm: bool = False

    @cached_property
    def grad_sums(self) -> Tensor:
        """The output gradients of a layer with channels, summed in each micro-batch."""
        return channel_sums(self.output_grads, self.micro_batches)

    def keep_grad_sums(self, sums: Tensor) -> None:
        """Set `grad_sums`, for a rule that came by them on the way."""
        vars(self)["grad_sums"] = sums


class Rule(ABC):
    def supports(self, layer: Any) -> bool:
        return True

    def keep(self, output: Tensor) -> Any:
        """Anything from the forward pass that saves work later."""
        return None

    @abstractmethod
    def row_dims(self, layer: Any, output: Tensor) -> int:
        """How many leading dimensions the layer treats as independent rows."""

    @abstractmethod
    def weight(self, call: LayerCall) -> Shares: ...

    def bias(self, call: LayerCall) -> Shares:
        return Stacked(call.micro_batches.stack(widen(call.output_grads)).sum(1))


def channel_sums(values: Tensor, micro_batches: Partition) -> Tensor:
    """(examples, rows, channels, *space) → (micro-batches, channels)."""
    space = range(3, values.ndim)
    if micro_batches.examples % micro_batches.size == 0:
        grouped: Tensor = widen(values).unflatten(0, (-1, micro_batches.size))
        return grouped.sum((1, 2, *(d + 1 for d in space)))
    per_example = widen(values).sum((1, *space))
    return micro_batches.stack(per_example[:, None]).sum(1)


# Keyed by the `forward` function, so a subclass keeps its rule only if it computes the same thing.
_RULES: dict[str, Rule] = {}


def _forward_name(layer_type: type[nn.Module]) -> str:
    forward = layer_type.forward
    return f"{forward.__module__}.{getattr(forward, '__qualname__', '')}"


def register(*layer_types: type[nn.Module] | str) -> Callable[[type[Rule]], type[Rule]]:
    """Give layer types a rule. A dotted name stands for a type that need not be installed."""

    def add(rule: type[Rule]) -> type[Rule]:
        for kind in layer_types:
            _RULES[f"{kind}.forward" if isinstance(kind, str) else _forward_name(kind)] = rule()
        return rule

    return add


def rule_for(layer: nn.Module) -> Rule | None:
    rule = _RULES.get(_forward_name(type(layer)))
    if rule is None or "forward" in vars(layer) or "weight" not in own_parameters(layer):
        return None
    return rule if rule.supports(layer) else None
