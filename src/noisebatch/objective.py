"""The only code that runs the model: a batch in, its gradient in `.grad`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from noisebatch.noise.layout import Groups, map_tensors
from noisebatch.noise.loss_weights import WeightedMean
from noisebatch.noise.meter import NoiseMeter
from noisebatch.noise.norms import widen
from noisebatch.noise.sandbox import (
    backward,
    random_state,
    set_random_state,
    state_restored,
    weights_swapped,
)

LossFunction = Callable[[Any, Any], Tensor]
Observer = Callable[[Any, Any], None]  # sees each chunk's outputs and targets


class Batch(NamedTuple):
    """Examples along the first axis of every tensor, with their positions in the data set."""

    inputs: Any
    targets: Any
    ids: Tensor

    @property
    def size(self) -> int:
        return len(self.ids)

    def rows(self, index: slice | Tensor) -> "Batch":
        taken: Batch = map_tensors(lambda tensor: tensor[index], self)
        return taken


@dataclass(frozen=True)
class Term:
    """`coefficient` times the batch's gradient at `weights`; None stands for the current ones."""

    coefficient: float = 1.0
    weights: Sequence[Tensor] | None = None


class Objective:
    """A model and its mean loss.

    Attributes:
        chunk_size: the most examples that one forward pass takes; None for no limit.
        chunk_by_micro_batch: measure by running each micro-batch as a chunk of its own.
        meter: measures the gradients while it is set.
        scale: the loss scale of 16-bit training.
        grad_evals: single-example gradients computed so far.
    """

    def __init__(self, model: nn.Module, loss_fn: LossFunction) -> None:
        self.model, self.loss_fn = model, loss_fn
        self.chunk_size: int | None = None
        self.chunk_by_micro_batch = False
        self.meter: NoiseMeter | None = None
        self.scale: Tensor | float = 1.0
        self.grad_evals = 0

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def backward(
        self, batch: Batch, terms: Sequence[Term] = (Term(),), observe: Observer | None = None
    ) -> Tensor:
        """Set `.grad` to the sum of the terms, and return the first term's loss."""
        self.model.zero_grad()
        chunks = Groups(batch.size, self._chunk_size(batch.size))
        if len(chunks) == 1:
            return self._backward_chunk(batch, terms, observe, whole_size=None)[0]
        results = [
            self._backward_chunk(batch.rows(rows), terms, observe, batch.size) for rows in chunks
        ]
        loss, weight = _weighted_mean(results)
        if isinstance(weight, Tensor):  # the loss has weights of its own
            gradients = [p.grad for p in self.parameters if p.grad is not None]
            torch._foreach_div_(gradients, torch.where(weight > 0, weight, 1))
            if self.meter is not None:
                self.meter.normalize()
        return loss

    def evaluate(self, batches: Iterable[Batch], observe: Observer | None = None) -> float:
        """The mean loss over whole data, in evaluation mode."""
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        results = []
        for batch in batches:
            with torch.no_grad():
                outputs = self.model(batch.inputs)
            if observe is not None:
                observe(outputs, batch.targets)
            # A graph from the outputs on lets the loss show its weights.
            tracked = map_tensors(
                lambda t: t.detach().requires_grad_(t.is_floating_point()), outputs
            )
            loss = self.loss_fn(tracked, batch.targets)
            results.append((loss.detach(), _weight_of(loss, batch.size)))
        for module, mode in modes:
            module.training = mode
        return _weighted_mean(results)[0].item()

    def _chunk_size(self, examples: int) -> int:
        size = min(self.chunk_size or examples, examples)
        if self.meter is not None and self.chunk_by_micro_batch:
            return min(size, self.meter.group_size(examples, alone=True, coupled=False))
        return size

    def _backward_chunk(
        self, chunk: Batch, terms: Sequence[Term], observe: Observer | None, whole_size: int | None
    ) -> tuple[Tensor, Tensor | float]:
        """Add the chunk's part to `.grad`. Returns its loss and its weight in the batch."""
        meter, pair = self.meter, (chunk.inputs, chunk.targets)
        if meter is not None:
            meter.start(
                self.model,
                pair,
                partial(self._scaled_losses, terms),
                alone=whole_size is None,
                several_losses=len(terms) > 1,
                batch_axis=0,
                scale=self.scale,
            )
        first: Tensor | None = None
        weight: Tensor | float = 1.0
        for term, outputs, loss in self._run(terms, pair):
            if first is None:
                first = loss.detach()
                if whole_size is not None:
                    weight = _weight_of(loss, chunk.size) / whole_size
                if meter is not None:
                    meter.see_loss(loss)
                if observe is not None:
                    observe(map_tensors(Tensor.detach, outputs), chunk.targets)
            backward(loss * (term.coefficient * weight * self.scale))
        if meter is not None:
            meter.finish(weight)
        self.grad_evals += chunk.size * len(terms)
        assert first is not None
        return first, weight

    def _scaled_losses(self, terms: Sequence[Term], pair: tuple[Any, Any]) -> Iterator[Tensor]:
        for term, _, loss in self._run(terms, pair):
            yield loss * (term.coefficient * self.scale)

    def _run(
        self, terms: Sequence[Term], pair: tuple[Any, Any]
    ) -> Iterator[tuple[Term, Any, Tensor]]:
        """Each term's outputs and loss. Its weights stay in place until the next is asked for."""
        inputs, targets = pair
        stream = random_state() if len(terms) > 1 else None
        for index, term in enumerate(terms):
            with ExitStack() as stack:
                if stream is not None and index:  # the same dropout masks for every term
                    set_random_state(stream)
                if term.weights is not None:
                    stack.enter_context(state_restored(self.model))
                    stack.enter_context(weights_swapped(self.parameters, term.weights))
                outputs = self.model(inputs)
                yield term, outputs, self.loss_fn(outputs, targets)


def _weight_of(loss: Tensor, examples: int) -> Tensor | float:
    mean = WeightedMean.inside(loss)
    return mean.total().to(widen(loss).dtype) if mean else float(examples)


def _weighted_mean(
    results: Sequence[tuple[Tensor, Tensor | float]],
) -> tuple[Tensor, Tensor | float]:
    """The mean of (loss, weight) pairs, and the total weight."""
    losses = widen(torch.stack([loss for loss, _ in results]))
    weights = torch.stack([torch.as_tensor(weight).to(losses) for _, weight in results])
    # The loss of a chunk that is all padding is NaN.
    mean = torch.where(weights > 0, losses * weights, 0).sum() / weights.sum()
    return mean, sum(weight for _, weight in results)
