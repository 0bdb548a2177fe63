"""Rules that users give for operations of their own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from noisebatch.errors import InputError, whole_from
from noisebatch.noise.rules.base import RULES, Arguments, Call, Rule
from noisebatch.noise.shares import Shares, Stacked
from noisebatch.tensors.norms import widen


def register_rule(
    operation: Any, shares: Callable[..., Tensor], *, weight: int = 1, features: int = 1
) -> None:
    """Say how a weight's gradient falls into micro-batches, in an operation of your own.

    The rule only measures: training goes on with the operation's own gradient.

    Args:
        operation: a subclass of `torch.autograd.Function`, or one of torch's functions or
            operators. Its first argument has the same rows as its one output.
        shares: `shares(grads, inputs, *other arguments)` gives the weight's gradient for each
            micro-batch, stacked. The output's gradient and the first argument both come as
            (micro-batches, rows, *features), padded with zeros.
        weight: the weight's place among the arguments. Register again for a second one.
        features: how many of the output's last dimensions are no rows.
    """
    whole_from(1).check(weight=weight)
    whole_from(0).check(features=features)
    if isinstance(operation, type) and issubclass(operation, torch.autograd.Function):
        if "apply" not in vars(operation):
            operation.apply = _seen_by_modes(operation.apply)
        operation = operation.apply
    elif isinstance(operation, type) or not callable(operation):
        raise InputError(f"a rule is for an autograd.Function or a torch function, not {operation}")
    earlier = RULES.get(operation)
    functions = earlier.functions if isinstance(earlier, CustomRule) else {}
    RULES[operation] = CustomRule(functions | {str(weight): shares}, features)


def _seen_by_modes(apply: Callable[..., Any]) -> Callable[..., Any]:
    def seen(*args: Any, **kwargs: Any) -> Any:
        if kwargs.pop("_handed_over", False) or not has_torch_function(args):
            return apply(*args, **kwargs)
        return handle_torch_function(seen, args, *args, **kwargs, _handed_over=True)

    return seen


@dataclass
class CustomRule(Rule):
    functions: dict[str, Callable[..., Tensor]]  # by the weight's place
    features: int

    def __post_init__(self) -> None:
        self.weights = tuple(self.functions)

    def bind(self, args: tuple[Any, ...], kwargs: Arguments) -> Arguments | None:
        if len(args) <= max(map(int, self.weights)):
            return None
        return {"input": args[0], **{str(place): args[place] for place in range(1, len(args))}}

    def row_dims(self, arguments: Arguments, output: Tensor) -> int:
        return output.ndim - self.features

    def shares(self, call: Call, wanted: Mapping[str, Tensor]) -> dict[str, Shares]:
        inputs, *others = call.arguments.values()
        rows = call.stacked(call.grads), call.stacked(inputs)
        found = {name: self.functions[name](*rows, *others) for name in wanted}
        for name, stacked in found.items():
            if stacked.shape != (expected := (len(call.split), *wanted[name].shape)):
                raise InputError(f"a rule must give shape {expected}, not {tuple(stacked.shape)}")
        return {name: Stacked(widen(stacked)) for name, stacked in found.items()}
