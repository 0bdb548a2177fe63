"""The only code that runs the model: a batch in, its gradient in `.grad`."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from noisebatch.data.batch import Batch
from noisebatch.errors import is_out_of_memory
from noisebatch.noise.engines.one_pass import OnePass
from noisebatch.noise.inventory import Inventory
from noisebatch.noise.layout.planner import Planner
from noisebatch.noise.meter import NoiseMeter
from noisebatch.tensors.device import Scale, loss_scale
from noisebatch.tensors.loss_weights import LossWeight
from noisebatch.tensors.nested import map_tensors
from noisebatch.tensors.norms import widen
from noisebatch.tensors.partition import Partition
from noisebatch.tensors.private import divide_each_
from noisebatch.tensors.ranks import ALONE, Ranks
from noisebatch.tensors.sandbox import backward, gradient_of, state_restored
from noisebatch.tensors.terms import PLAIN, Term, each_term
from noisebatch.tensors.transfer import constant
from noisebatch.training.chunks import ChunkPlan
from noisebatch.training.cluster.reducer import Reducer
from noisebatch.training.task import Task

Batches = Callable[[], Iterable[Batch]]
WeightedLoss = tuple[Tensor, Tensor | float]


class Watchers(NamedTuple):
    """Who sees a batch's passes: the meter its gradients, and the task's metric its outputs."""

    meter: NoiseMeter | None = None
    task: Task | None = None

    def show(self, outputs: Any, targets: Tensor) -> None:
        if self.task is not None:
            self.task.observe(map_tensors(Tensor.detach, outputs), targets)

    def start_afresh(self) -> None:
        if self.meter is not None:
            self.meter.discard()
        if self.task is not None:
            self.task.score.reset()


NOBODY = Watchers()


class Objective:
    """A model and its mean loss. With several ranks, each passes its own part of every batch.

    Attributes:
        chunks: how batches are cut. They are cut smaller when memory runs out.
        grad_evals: single-example gradients that all ranks have computed.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any, Any], Tensor],
        ranks: Ranks = ALONE,
        chunks: ChunkPlan | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        self.model, self.loss_fn, self.ranks = model, loss_fn, ranks
        self.chunks, self.grad_evals = chunks or ChunkPlan(), 0
        self.parameters: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        self._scaler, self._planner = scaler, Planner()
        self._reducer = Reducer(self.parameters) if ranks.count > 1 else None
        self._attempted = 0  # the size of the latest chunk

    @cached_property
    def _inventory(self) -> Inventory:
        return Inventory(self.model, self.parameters)

    @property
    def scale(self) -> Scale:
        """The loss scale of 16-bit training, which `.grad` carries."""
        return loss_scale(self._scaler, self.parameters[0].device)

    def backward(
        self,
        batch: Batch,
        terms: Sequence[Term] = PLAIN,
        watchers: Watchers = NOBODY,
        examples: int | None = None,
    ) -> Tensor:
        """Set `.grad` to the terms' sum, and return the first's loss.

        `examples` counts those of all ranks. It is needed where their parts differ in size.
        """
        examples = examples or batch.size * self.ranks.count
        overlaps = self.chunks.overlaps and len(terms) == 1
        return self.backward_over(lambda: [batch], examples, terms, watchers, overlaps)

    def backward_over(
        self,
        batches: Batches,
        examples: int,
        terms: Sequence[Term],
        watchers: Watchers,
        overlaps: bool = False,
    ) -> Tensor:
        """The same for the mean loss over several batches, which hold `examples` on all ranks.

        `overlaps`: there is but one, and its last backward pass sends the gradient as it goes.
        """
        run_chunk, meter = partial(self._backward_chunk, terms, watchers), watchers.meter
        reducer = self._reducer

        def backward_locally() -> list[WeightedLoss]:
            self.model.zero_grad()
            results: list[WeightedLoss] = []
            for batch in batches():
                size = min(self.chunks.size or batch.size, batch.size)
                if meter is not None and self.chunks.by_micro_batch:
                    size = min(size, meter.micro_batch_for(batch.size))
                self._attempted = size
                if size == examples and reducer is None:
                    return [run_chunk(batch, None, None)]
                for rows in Partition(batch.size, size):
                    sends = overlaps and rows.stop == batch.size
                    results.append(
                        run_chunk(batch.rows(rows), examples, results if sends else None)
                    )
            return results

        results = self._within_memory(backward_locally, watchers)
        self.grad_evals += examples * len(terms)
        if reducer is None:
            loss, weight = _weighted_mean(results)
        else:
            if not overlaps:
                reducer.after_backward(_weighted_sums(results))
            total, weight = reducer.take_means()
            loss = total / weight
        if isinstance(weight, Tensor):  # the loss has weights of its own, or the ranks do
            gradients = [p.grad for p in self.parameters if p.grad is not None]
            divide_each_(gradients, torch.where(weight > 0, weight, 1))
        return loss

    def _within_memory[T](self, attempt: Callable[[], T], watchers: Watchers) -> T:
        """Halve the chunk until the attempt fits."""
        while True:
            try:
                return attempt()
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback holds the failed pass's tensors.
            has_sent = self._reducer is not None and self._reducer.is_armed
            self.chunks = self.chunks.after_failing_on(self._attempted, has_sent)
            watchers.start_afresh()

    def block_gradients(
        self, batch: Batch, block: int, watchers: Watchers
    ) -> tuple[Tensor, dict[Tensor, Tensor]]:
        """The batch's loss, and the stacked gradients of each block's own mean loss."""
        blocks = Partition(batch.size, block)
        at_once = partial(self._in_one_pass, batch, blocks, watchers)
        if found := self._within_memory(at_once, watchers):
            return found
        losses: list[WeightedLoss] = []
        stacked = {p: p.new_empty(len(blocks), *p.shape) for p in self.parameters}
        for index, part in enumerate(map(batch.rows, blocks)):
            losses.append((self.backward(part, PLAIN, watchers), part.size))
            for parameter in self.parameters:
                stacked[parameter][index] = gradient_of(parameter)
        return _weighted_mean(losses)[0], stacked

    def _in_one_pass(
        self, batch: Batch, blocks: Partition, watchers: Watchers
    ) -> tuple[Tensor, dict[Tensor, Tensor]] | None:
        if not self.chunks.separable or batch.size > (self.chunks.size or batch.size):
            return None
        self._attempted = batch.size
        model, planner, parameters = self.model, self._planner, self.parameters
        with closing(
            OnePass(model, self._inventory, planner, blocks, True, set(parameters))
        ) as seen:
            outputs, loss, weight = self._forward(batch.inputs, batch.targets)
            if isinstance(weight, Tensor) and weight != batch.targets.numel():
                return None
            if seen.interceptor.tapper.met_unknown:
                planner.search(model, loss, [batch.size], seen.interceptor.caches.values())
            seen.listen(blocks, take_shares=True)
            backward(loss)
            if (stacked := seen.formed_shares()) is None:
                return None
        factors = tuple(batch.size / size for size in blocks.sizes)
        watchers.show(outputs, batch.targets)
        self.grad_evals += batch.size
        means = {
            p: rows * constant(factors, rows).view(-1, *[1] * p.ndim) for p, rows in stacked.items()
        }
        return loss.detach(), means

    def evaluate(self, batches: Iterable[Batch], watchers: Watchers = NOBODY) -> float:
        """The mean loss over whole data, in evaluation mode."""
        results = []
        watchers.start_afresh()
        with ExitStack() as undo:
            for module in self.model.modules():
                undo.callback(setattr, module, "training", module.training)
            self.model.eval()
            for batch in batches:
                with torch.no_grad():
                    outputs, loss, weight = self._forward(batch.inputs, batch.targets)
                watchers.show(outputs, batch.targets)
                results.append((loss, weight))
        totals, weights = self.ranks.gather(
            *_weighted_sums(results).tolist() if results else (0, 0)
        )
        return sum(totals) / sum(weights) if sum(weights) else math.nan

    def _backward_chunk(
        self,
        terms: Sequence[Term],
        watchers: Watchers,
        chunk: Batch,
        whole_size: int | None,
        sent_with: list[WeightedLoss] | None,
    ) -> WeightedLoss:
        """Add the chunk's part to `.grad`. Returns its loss and its weight in the batch.

        A chunk that ends the rank's work is `sent_with` the results of those before it.
        """
        pair, scale, meter = (chunk.inputs, chunk.targets), self.scale, watchers.meter
        first: WeightedLoss | None = None
        with ExitStack() as stack:
            begin_backward = meter and stack.enter_context(
                meter.watch(
                    self.model,
                    pair,
                    partial(self._scaled_losses, terms),
                    alone=whole_size is None,
                    several_losses=len(terms) > 1,
                    batch_axis=0,
                )
            )
            for term, outputs, loss, weight in stack.enter_context(closing(self._run(terms, pair))):
                if first is None:
                    first = loss.detach(), (weight / whole_size if whole_size else 1.0)
                    watchers.show(outputs, chunk.targets)
                loss = _times(loss, first[1], scale, term.coefficient)
                if begin_backward:
                    begin_backward(loss, chunk.size / (whole_size or chunk.size), first[1], scale)
                    begin_backward = None
                if self._reducer is not None and sent_with is not None:
                    self._reducer.during_backward(loss, _weighted_sums([*sent_with, first]))
                else:
                    backward(loss)
        assert first is not None
        return first

    def _scaled_losses(self, terms: Sequence[Term], pair: tuple[Any, Any]) -> Iterator[Tensor]:
        for term, _, loss, _ in self._run(terms, pair):
            yield loss * (term.coefficient * self.scale)

    def _run(self, terms: Sequence[Term], pair: tuple[Any, Any]) -> Generator[Any]:
        """Each term, and its `_forward`. Its weights stay in place until the next is asked for."""
        for term in each_term(terms, partial(state_restored, self.model)):
            yield term, *self._forward(*pair)

    def _forward(self, inputs: Any, targets: Tensor) -> tuple[Any, Tensor, Tensor | float]:
        """The outputs, the loss, and its weight among the losses of other examples."""
        outputs = self.model(inputs)
        with LossWeight() as seen:
            loss = self.loss_fn(outputs, targets)
        return outputs, loss, seen.of(loss, len(targets))


def _times(loss: Tensor, *factors: Tensor | float) -> Tensor:
    for factor in factors:
        if isinstance(factor, Tensor) or factor != 1:
            loss = loss * factor
    return loss


def _weighted_sums(results: Sequence[WeightedLoss]) -> Tensor:
    """Of (loss, weight) pairs: Σ loss · weight and Σ weight."""
    losses = widen(torch.stack([loss for loss, _ in results]))
    weights = torch.stack([w if isinstance(w, Tensor) else constant(w, losses) for _, w in results])
    # The loss of a chunk that is all padding is NaN.
    return torch.stack([torch.where(weights > 0, losses * weights, 0), weights]).sum(1)


def _weighted_mean(results: Sequence[WeightedLoss]) -> WeightedLoss:
    """The mean of (loss, weight) pairs, and the total weight: a plain number if they all are."""
    if len(results) == 1:
        return results[0]
    total, weight = _weighted_sums(results)
    return total / weight, weight if isinstance(results[0][1], Tensor) else sum(
        w for _, w in results
    )
