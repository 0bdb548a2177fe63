"""Where an optimizer's gradients come from: a closure here, the objective in the application."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from noisebatch.errors import InputError
from noisebatch.tensors.sandbox import buffers_restored, gradient_of
from noisebatch.tensors.terms import NOTHING, PLAIN, ByParameter, Term, add_to_gradients, each_term

Closure = Callable[[], Any]  # computes a loss, backpropagates it and returns it


class BlockGradients(NamedTuple):
    """The gradient of each block's mean loss, stacked in the order of `blocks`."""

    loss: Any
    blocks: list[int]
    gradients: dict[Tensor, Tensor]


class Source:
    """One batch, as a closure gives it. Each method that returns a loss also sets `.grad`.

    Attributes:
        epochs: the part of the training data that this batch is; 0 where that is not known, and
            the user takes the snapshots.
        progress: the part of the run's budget that is spent.
    """

    epochs = 0.0
    progress = 0.0

    def __init__(
        self, parameters: Sequence[Tensor], closure: Closure | None, block: int | None = None
    ) -> None:
        self.parameters, self._closure, self._block = parameters, closure, block

    def batch(
        self, terms: Sequence[Term] = PLAIN, common: ByParameter = NOTHING, measured: bool = True
    ) -> Any:
        """The terms' sum, plus what all examples have in `common`. Returns the first's loss."""
        assert self._closure is not None
        losses, gradients = [], []
        for term in each_term(terms, buffers_restored):
            self._clear()
            with torch.enable_grad():
                losses.append(self._closure())
            used = {p: p.grad.to_dense() for p in self.parameters if p.grad is not None}
            gradients.append((used, term.coefficient))
        self._clear()
        for values, coefficient in gradients:
            add_to_gradients(values, coefficient)
        add_to_gradients(common)
        return losses[0]

    def full(self, weights: ByParameter) -> Any:
        """The whole training loss at `weights`, for which the closure must have been written."""
        return self.batch([Term(weights=weights)])

    def by_block(self) -> BlockGradients:
        if self._block is None:
            raise InputError("SAGA must know the batch: call step(closure, block=its number)")
        loss = None if self._closure is None else self.batch()
        stacked = {parameter: gradient_of(parameter)[None] for parameter in self.parameters}
        return BlockGradients(loss, [self._block], stacked)

    def mean_of(self, stacked: ByParameter, common: ByParameter) -> None:
        """Set `.grad` to the mean of the blocks' corrected gradients, plus `common`."""
        for parameter, rows in stacked.items():
            parameter.grad = torch.empty_like(parameter).copy_(rows.mean(0))
        add_to_gradients(common)

    def _clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None
