"""Taps: a view of one operation's input and output gradient during the ordinary backward pass.

A tap is an identity function on the output. Where its rule replaces the gradient, the operation
runs with its weights detached, and the tap supplies their gradients in autograd's place.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from noisebatch.noise.engines.origins import Origin
from noisebatch.noise.layout.axes import Selection
from noisebatch.noise.rules.base import Arguments, Rule
from noisebatch.tensors.device import full_precision
from noisebatch.tensors.graph import Edge, Gradients, Node, is_custom
from noisebatch.tensors.private import unintercepted


class Listener(Protocol):
    def hear(self, tap: Tap, inputs: Tensor | None, grads: Tensor) -> Mapping[str, Tensor]:
        """Take the tap's shares. Returns its weights' gradients, if it replaces them."""


@dataclass(eq=False)
class Tap:
    """One call of an operation on weights.

    Attributes:
        key: the same for every call that shares its layout.
        origins: of the arguments that are weights.
        edges: where the shares of computed weights are carried back from, as far as `closed`.
        is_tentative: it met only constants, so it may have met no examples.
        rerun: for a tap that replaces gradients, the operation on another input, and on
            stand-ins for its weights by `id`.
    """

    key: Hashable
    rule: Rule
    listener: Listener
    arguments: Arguments
    origins: dict[str, Origin]
    edges: dict[str, Edge]
    row_shape: torch.Size
    selection: Selection | None
    is_tentative: bool = False
    closed: frozenset[Edge] = field(default_factory=frozenset)
    rerun: Callable[[Tensor | None, Mapping[int, Tensor]], Tensor] | None = None
    kept: Any = None
    feeds_batch_norm: bool = False

    def note_batch_norm(self) -> None:
        self.feeds_batch_norm = True

    def attach(self, output: Tensor, inputs: Tensor | None, in_place: bool = False) -> Tensor:
        weights = [self.arguments[name] for name in self.origins] if self.rerun else []
        if inputs is not None and not weights:
            inputs = inputs.detach()
        tapped: Tensor = _Identity.apply(output, inputs, self, in_place, *weights)
        return tapped


def tap_at(node: Node) -> Tap | None:
    return getattr(node, "tap", None) if is_custom(node) else None


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, output: Tensor, inputs: Tensor | None, tap: Tap, in_place: bool, *_: Tensor
    ) -> Tensor:
        ctx.tap = tap
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(inputs)
        if in_place:
            ctx.mark_dirty(output)
        # Returning `output` unchanged would make a view, which forbids in-place activations.
        return output if in_place else output.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        tap, (grads,) = ctx.tap, gradients
        if grads is None:
            return (None,) * len(ctx.needs_input_grad)
        (inputs,) = ctx.saved_tensors
        with unintercepted(), full_precision(grads):
            if not torch.is_grad_enabled():
                found = tap.listener.hear(tap, inputs, grads)
                return grads, None, None, None, *(found[name] for name in tap.origins if tap.rerun)
            if tap.rerun is None:
                return grads, None, None, None
            for_inputs, *for_weights = _differentiable_gradients(tap, inputs, grads)
        return None, for_inputs, None, None, *for_weights


def _differentiable_gradients(tap: Tap, inputs: Tensor | None, grads: Tensor) -> Gradients:
    """Under `create_graph`, gradients must depend on the real weights, not on detached ones."""
    assert tap.rerun is not None
    # Aliases, so that the gradient stops here and the parameters' hooks stay silent.
    weights = {id(w): w.view_as(w) for w in map(tap.arguments.__getitem__, tap.origins)}
    inputs = None if inputs is None else inputs.view_as(inputs)
    moving = [inputs] if inputs is not None and inputs.requires_grad else []
    is_narrow = grads.element_size() < 4
    with torch.autocast(grads.device.type, grads.dtype if is_narrow else None, enabled=is_narrow):
        output = tap.rerun(inputs, weights)
    found = torch.autograd.grad(output, [*moving, *weights.values()], grads, create_graph=True)
    return found if moving else (None, *found)
