"""The gradients of a step that is not over, kept where no `zero_grad` or clipping finds them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor, distributed

from noisebatch.tensors.device import Scale
from noisebatch.tensors.private import multiply_each_, times_each
from noisebatch.tensors.ranks import Ranks


@dataclass
class Held:
    """They are `unit` times the weighted sum of some passes' gradients.

    Attributes:
        aside: by position in the optimizer. Empty while they are in `.grad`.
        weight: the sum of the passes' weights, where one of the user's windows has 1.
    """

    aside: dict[int, Tensor] = field(default_factory=dict)
    weight: float = 0.0
    unit: Scale = 1.0

    def add(self, weight: float) -> None:
        self.weight += weight

    def put_aside(self, parameters: Sequence[Tensor]) -> None:
        for slot, parameter in enumerate(parameters):
            if (gradient := parameter.grad) is not None:
                self.aside[slot], parameter.grad = gradient, None

    def leave_copy(self, parameters: Sequence[Tensor], unit: Scale) -> None:
        """For a loop that looks at `.grad`, and may do what it likes with it."""
        copies = times_each(list(self.aside.values()), unit / self.unit) if self.aside else []
        for slot, gradient in zip(self.aside, copies, strict=True):
            parameters[slot].grad = gradient

    def copy(self) -> Held:
        return Held({slot: g.clone() for slot, g in self.aside.items()}, self.weight, self.unit)

    def bring_back(self, parameters: Sequence[Tensor], unit: Scale) -> None:
        """Into `.grad`, in another unit."""
        while self.aside:
            slot, gradient = self.aside.popitem()
            parameters[slot].grad = gradient.to(parameters[slot].device, parameters[slot].dtype)
        factor, self.unit = unit / self.unit, unit
        is_due = self.weight and (isinstance(factor, Tensor) or factor != 1)
        if is_due and (gradients := [g for p in parameters if (g := p.grad) is not None]):
            multiply_each_(gradients, factor)

    def average(self, parameters: Sequence[Tensor], ranks: Ranks) -> None:
        """Make what is aside the mean over DDP's ranks. All of them must call this."""
        for slot in sorted(set().union(*ranks.gather_objects(set(self.aside)))):
            if slot not in self.aside:
                self.aside[slot] = parameters[slot].new_zeros(parameters[slot].shape)
            distributed.all_reduce(self.aside[slot].div_(ranks.count), group=ranks.group)
