"""Taps: a view of each layer's inputs and output gradients during an ordinary backward pass.

A tapped layer runs with its parameters detached. An identity function on its output receives the
output gradient, and supplies the parameters' gradients in autograd's place.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from noisebatch.errors import InputError
from noisebatch.noise.rules.base import Rule, rule_for
from noisebatch.noise.rules.normalization import uses_batch_statistics
from noisebatch.tensors.private import compiler_is_loaded, own_parameters

TapKey = tuple[str, int]  # the layer's name, and how many dimensions of rows it was given


@dataclass
class Tap:
    """One call of a tapped layer."""

    name: str
    layer: nn.Module
    rule: Rule
    row_shape: torch.Size
    parameters: dict[str, Tensor]
    kept: Any  # what the rule keeps from the forward pass
    feeds_batch_norm: bool = False

    @property
    def key(self) -> TapKey:
        return self.name, len(self.row_shape)

    def note_batch_norm(self) -> None:
        self.feeds_batch_norm = True


class Listener(Protocol):
    def stand_in(self, tap: Tap, parameter: Tensor) -> Tensor:
        """The tensor that receives a tap's gradient for this parameter."""

    def gradients(self, tap: Tap, inputs: Tensor, output_grads: Tensor) -> Sequence[Tensor | None]:
        """The gradients of `tap.parameters`."""


class SecondOrderError(InputError):
    """A tap cannot give the gradient of a gradient."""


class _TapFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, output: Tensor, inputs: Tensor, tap: Tap, listener: Listener, *stand_ins: Tensor
    ) -> Tensor:
        ctx.tap, ctx.listener = tap, listener
        ctx.save_for_backward(inputs)
        # Returning `output` itself would make a view, which forbids in-place activations.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise SecondOrderError(
                f"the loss now differentiates a gradient of {ctx.tap.name!r} (create_graph=True); "
                "measure it with engine='loop'"
            )
        (inputs,), (output_grads,) = ctx.saved_tensors, grads
        gradients = ctx.listener.gradients(ctx.tap, inputs, output_grads)
        return output_grads, None, None, None, *gradients


def _tapped_forward(
    name: str, layer: nn.Module, rule: Rule, listener: Listener, *args: Any, **kwargs: Any
) -> Any:
    forward, slots = type(layer).forward, own_parameters(layer)
    inputs = args[0] if args else next(iter(kwargs.values()))
    if uses_batch_statistics(layer) and (source := getattr(inputs.grad_fn, "tap", None)):
        source.note_batch_norm()
    trained = {
        slot: parameter
        for slot in ("weight", "bias")
        if (parameter := slots.get(slot)) is not None and parameter.requires_grad
    }
    plain_inputs = type(inputs) in (Tensor, nn.Parameter) and inputs.layout == torch.strided
    if not (trained and torch.is_grad_enabled() and plain_inputs and inputs.numel()):
        return forward(layer, *args, **kwargs)
    slots.update({slot: parameter.detach() for slot, parameter in trained.items()})
    try:
        output = forward(layer, *args, **kwargs)
    finally:
        slots.update(trained)
    row_shape = output.shape[: rule.row_dims(layer, output)]
    tap = Tap(name, layer, rule, row_shape, dict(trained), rule.keep(output))
    stand_ins = [listener.stand_in(tap, parameter) for parameter in trained.values()]
    return _TapFunction.apply(output, inputs.detach(), tap, listener, *stand_ins)


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run compiled models eagerly: taps and slices would make them compile again."""
    with ExitStack() as stack:
        if compiler_is_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def tapped(model: nn.Module, listener: Listener) -> Iterator[None]:
    """Tap every layer that has a rule. Keep this open through the backward pass."""
    layers = [(name, layer, rule_for(layer)) for name, layer in model.named_modules()]
    ruled = [(name, layer, rule) for name, layer, rule in layers if rule is not None]
    for name, layer, rule in ruled:
        vars(layer)["forward"] = partial(_tapped_forward, name, layer, rule, listener)
    try:
        with uncompiled():
            yield
    finally:
        for _, layer, _ in ruled:
            del vars(layer)["forward"]
