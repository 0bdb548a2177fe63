"""What a rule is, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from noisebatch.noise.layout.axes import Bins, Regular, RowLayout, Selection
from noisebatch.noise.shares import Shares
from noisebatch.tensors.norms import wide_sum
from noisebatch.tensors.partition import Partition
from noisebatch.tensors.transfer import upload

Arguments = dict[str, Any]


@dataclass
class Call:
    """One call of an operation, seen from the backward pass.

    Attributes:
        arguments: by name. `input` holds what the rule chose to save.
        grads: the gradient of the output.
        row_dims: how many leading dimensions of it are rows.
    """

    arguments: Arguments
    grads: Tensor
    row_dims: int
    layout: RowLayout
    selection: Selection | None
    split: Partition
    kept: Any = None
    feeds_batch_norm: bool = False

    def __post_init__(self) -> None:
        self._bins: Bins | None = None

    @property
    def is_in_order(self) -> bool:
        """Whether the rows of each example lie together, one example after another."""
        layout = self.layout
        return isinstance(layout, Regular) and not layout.axis and layout.part != "inner"

    @property
    def owners(self) -> Tensor:
        """The example of each index along the layout's axis."""
        found = self.layout.owners(self.grads.shape, self.split.examples, self.selection)
        return upload(found, self.grads.device)

    def stacked(self, tensor: Tensor) -> Tensor:
        """A tensor with the output's rows → (micro-batches, rows of each, *features)."""
        layout, split = self.layout, self.split
        if self.is_in_order and not split.examples % split.size:
            return tensor.reshape(len(split), -1, *tensor.shape[self.row_dims :])
        if isinstance(layout, Regular):
            return split.stack(layout.arrange(tensor, self.row_dims, split.examples))
        self._bins = self._bins or Bins(self.owners, split)
        return self._bins.arrange(tensor.movedim(layout.axis, 0), self.row_dims)


class Rule(ABC):
    """How one operation's gradient falls into shares.

    Attributes:
        signature: the operation's arguments in order, with their defaults.
        weights: the arguments that it gives shares for.
    """

    signature: Mapping[str, Any]
    weights: tuple[str, ...] = ("weight", "bias")

    def bind(self, args: tuple[Any, ...], kwargs: Arguments) -> Arguments | None:
        """The arguments by name, or None for a call that the rule cannot serve."""
        if len(args) > len(self.signature) or not kwargs.keys() <= self.signature.keys():
            return None
        arguments = {**self.signature, **kwargs}
        arguments.update(zip(self.signature, args, strict=False))
        return arguments if self.supports(arguments) else None

    def supports(self, arguments: Arguments) -> bool:
        return True

    def replaces(self, arguments: Arguments) -> bool:
        """Whether the shares' total serves as the gradient, which spares autograd the same work."""
        return False

    def save(self, arguments: Arguments, output: Tensor) -> Tensor | None:
        """The input, in the form that the backward pass is to get."""
        return arguments.get("input")

    def keep(self, output: Tensor) -> Any:
        """Anything small from the forward pass that saves work later."""
        return None

    @abstractmethod
    def row_dims(self, arguments: Arguments, output: Tensor) -> int:
        """How many leading dimensions the operation treats as independent rows."""

    @abstractmethod
    def shares(self, call: Call, wanted: Mapping[str, Tensor]) -> Mapping[str, Shares]:
        """The shares of at least the wanted weights."""


def named(names: str, **defaults: Any) -> Arguments:
    """A signature. Arguments that are given no default have None."""
    return dict.fromkeys(names.split()) | defaults


RULES: dict[Any, Rule] = {}


def serves(*operations: Any) -> Callable[[type[Rule]], type[Rule]]:
    def add(rule: type[Rule]) -> type[Rule]:
        RULES.update(dict.fromkeys(filter(None, operations), rule()))
        return rule

    return add


def channel_sums(values: Tensor) -> Tensor:
    """(micro-batches, rows, channels, *space) → (micro-batches, channels)."""
    return wide_sum(values, (1, *range(3, values.ndim)))
