"""The divisor of a loss that skips padding or weights its classes, wherever it is computed."""

from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from noisebatch.tensors.norms import widen


class LossWeight(TorchFunctionMode):
    """Notes the total weight of each cross-entropy mean that is computed inside it."""

    def __init__(self) -> None:
        self._totals: list[Tensor] = []

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_entropy = func is functional.cross_entropy or func is functional.nll_loss
        if is_entropy and kwargs["reduction"] == "mean" and not args[1].is_floating_point():
            counted, by_class = args[1] != kwargs["ignore_index"], kwargs["weight"]
            each = counted if by_class is None else widen(by_class)[args[1] * counted] * counted
            self._totals.append(each.sum())
        return func(*args, **(kwargs or {}))

    def of(self, loss: Tensor, examples: int) -> Tensor | float:
        """The weight of a loss among others like it: that of its one mean, or else its size."""
        return self._totals[0].to(widen(loss)) if len(self._totals) == 1 else float(examples)
