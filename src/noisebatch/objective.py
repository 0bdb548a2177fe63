"""The only code that runs the model: a batch in, its gradient in `.grad`."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from noisebatch.batch import Batch
from noisebatch.chunks import smaller_chunk
from noisebatch.errors import is_out_of_memory
from noisebatch.noise.loss_weights import WeightedMean
from noisebatch.noise.meter import NoiseMeter
from noisebatch.noise.one_pass import OnePass
from noisebatch.noise.probe import Planner
from noisebatch.ranks import ALONE, Ranks
from noisebatch.tensors.groups import Groups
from noisebatch.tensors.nested import map_tensors
from noisebatch.tensors.norms import widen
from noisebatch.tensors.sandbox import backward, gradient_of, state_restored
from noisebatch.tensors.terms import PLAIN, Term, each_term

LossFunction = Callable[[Any, Any], Tensor]
Observer = Callable[[Any, Any], None]  # sees each chunk's outputs and targets
T = TypeVar("T")


class Objective:
    """A model and its mean loss. With several ranks, each passes its own part of every batch.

    Attributes:
        chunk_size: the most examples that one forward pass takes; None for no limit.
        may_chunk: `chunk_size` may shrink when memory runs out, to a multiple of `chunk_unit`.
        forget_observations: called before a failed pass is observed again.
        chunk_by_micro_batch: measure by running each micro-batch as a chunk of its own.
        separable: the loss is known to be a mean over examples that do not affect each other, and
            every parameter has a one-pass rule.
        meter: measures the gradients while it is set.
        scale: the loss scale of 16-bit training.
        grad_evals: single-example gradients that this rank has computed.
    """

    def __init__(self, model: nn.Module, loss_fn: LossFunction, ranks: Ranks = ALONE) -> None:
        self.model, self.loss_fn, self.ranks = model, loss_fn, ranks
        self.chunk_size: int | None = None
        self.may_chunk, self.chunk_unit = False, 1
        self.forget_observations: Callable[[], None] = lambda: None
        self.chunk_by_micro_batch = False
        self.separable = False
        self.meter: NoiseMeter | None = None
        self.scale: Tensor | float = 1.0
        self.grad_evals = 0
        self._planner = Planner()
        self._attempted = 0  # the size of the latest chunk

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def backward(
        self, batch: Batch, terms: Sequence[Term] = PLAIN, observe: Observer | None = None
    ) -> Tensor:
        """Set `.grad` to the sum of the terms, and return the first term's loss."""
        return self.backward_over(lambda: [batch], batch.size, terms, observe)

    def backward_over(
        self,
        batches: Callable[[], Iterable[Batch]],
        examples: int,
        terms: Sequence[Term] = PLAIN,
        observe: Observer | None = None,
    ) -> Tensor:
        """The same for the mean loss over several batches, which hold `examples` in all."""

        def backward_locally() -> tuple[Tensor, Tensor | float]:
            self.model.zero_grad()
            results = []
            for batch in batches():
                size = self._attempted = self._chunk_size(batch.size)
                if size == examples and self.ranks.count == 1:
                    return self._backward_chunk(batch, terms, observe, whole_size=None)
                chunks = map(batch.rows, Groups(batch.size, size))
                results += [self._backward_chunk(c, terms, observe, examples) for c in chunks]
            return _weighted_mean(results)

        loss, weight = self._within_memory(backward_locally, observe)
        if self.ranks.count > 1:
            weight = torch.as_tensor(weight).to(loss)
            own = torch.stack([torch.where(weight > 0, loss * weight, 0), weight])
            total, weight = self.ranks.sum_gradients(self.parameters, examples, own)
            loss = total / weight
            if self.meter is not None:
                self.meter.pool(examples)
        if isinstance(weight, Tensor):  # the loss has weights of its own, or the ranks do
            gradients = [p.grad for p in self.parameters if p.grad is not None]
            torch._foreach_div_(gradients, torch.where(weight > 0, weight, 1))
            if self.meter is not None:
                self.meter.normalize()
        return loss

    def _within_memory(self, attempt: Callable[[], T], observe: Observer | None) -> T:
        """Halve the chunk until the attempt fits."""
        counted = self.grad_evals
        while True:
            try:
                return attempt()
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback holds the failed pass's tensors.
            self.chunk_size = smaller_chunk(self._attempted, self.chunk_unit, self.may_chunk)
            self.grad_evals = counted
            if self.meter is not None:
                self.meter.reset()
            if observe is not None:
                self.forget_observations()

    @contextmanager
    def unmeasured(self) -> Iterator[None]:
        meter, self.meter = self.meter, None
        try:
            yield
        finally:
            self.meter = meter

    def block_gradients(
        self, batch: Batch, block: int, observe: Observer
    ) -> tuple[Tensor, dict[Tensor, Tensor]]:
        """The batch's loss, and the stacked gradients of each block's own mean loss."""
        blocks, parameters = Groups(batch.size, block), self.parameters
        if found := self._within_memory(lambda: self._in_one_pass(batch, blocks, observe), observe):
            return found
        losses: list[tuple[Tensor, Tensor | float]] = []
        stacked = {p: p.new_empty(len(blocks), *p.shape) for p in parameters}
        with self.unmeasured():
            for index, rows in enumerate(blocks):
                part = batch.rows(rows)
                losses.append((self.backward(part, observe=observe), part.size))
                for parameter in parameters:
                    stacked[parameter][index] = gradient_of(parameter)
        return _weighted_mean(losses)[0], stacked

    def _in_one_pass(
        self, batch: Batch, blocks: Groups, observe: Observer
    ) -> tuple[Tensor, dict[Tensor, Tensor]] | None:
        if not self.separable or batch.size > (self.chunk_size or batch.size):
            return None
        self._attempted = batch.size
        pair, parameters = (batch.inputs, batch.targets), self.parameters
        plan = self._planner.plan_for(self.model, pair, partial(self._scaled_losses, PLAIN), 0)
        taps = plan if plan.tappable else None
        with closing(OnePass(self.model, parameters, blocks, taps, several_losses=True)) as shares:
            outputs = self.model(batch.inputs)
            loss = self.loss_fn(outputs, batch.targets)
            mean = WeightedMean.inside(loss)
            weighted = mean is not None and not bool((mean.row_weights() == 1).all())
            shares.listening = True
            backward(loss)
            if weighted or shares.missed:
                return None
            stacked = {parameter: shares.formed_shares(parameter) for parameter in parameters}
        factors = batch.size / torch.tensor(blocks.sizes, dtype=torch.float64)
        observe(map_tensors(Tensor.detach, outputs), batch.targets)
        self.grad_evals += batch.size
        return loss.detach(), {
            p: rows * factors.to(rows).view(-1, *[1] * p.ndim) for p, rows in stacked.items()
        }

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
        mean, weight = map(float, _weighted_mean(results)) if results else (0.0, 0.0)
        totals, weights = self.ranks.gather(mean * weight if weight else 0, weight)
        return sum(totals) / sum(weights) if sum(weights) else math.nan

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
        with closing(self._run(terms, pair)) as passes:
            for term, outputs, loss in passes:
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
    ) -> Generator[tuple[Term, Any, Tensor], None, None]:
        """Each term's outputs and loss. Its weights stay in place until the next is asked for."""
        inputs, targets = pair
        for term in each_term(terms, partial(state_restored, self.model)):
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
