"""One step's batch, as the optimizer sees it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from noisebatch.data.module import Draw, ResizableData
from noisebatch.noise.meter import NoiseMeter
from noisebatch.optim.base import GradientOptimizer
from noisebatch.optim.source import BlockGradients, Source
from noisebatch.tensors.sandbox import state_restored, weights_swapped
from noisebatch.tensors.terms import NOTHING, PLAIN, ByParameter, Term, add_to_gradients
from noisebatch.training.objective import NOBODY, Objective, Watchers


class StepSource(Source):
    """Gives the optimizer the objective's gradients, and shows them to the meter, if any."""

    def __init__(
        self,
        objective: Objective,
        data: ResizableData,
        draw: Draw,
        watchers: Watchers,
        optimizer: GradientOptimizer,
        progress: float,
    ) -> None:
        super().__init__(objective.parameters, None)
        self._objective, self._data, self._draw = objective, data, draw
        self._meter, self._task = watchers
        self._with_penalty = optimizer.with_penalty
        self.progress = progress
        self.epochs = draw.size / data.population if data.population else 0.0
        watchers.start_afresh()

    def batch(
        self, terms: Sequence[Term] = PLAIN, common: ByParameter = NOTHING, measured: bool = True
    ) -> Any:
        task, self._task = self._task, None  # the metric counts each example once
        meter, (batch, size, *_) = self._meter if measured else None, self._draw
        loss = self._objective.backward(batch, terms, Watchers(meter, task), size)
        self._complete(common, meter)
        return loss

    def full(self, weights: ByParameter) -> Any:
        objective, data = self._objective, self._data
        assert data.population is not None
        with state_restored(objective.model), weights_swapped(weights):
            epoch = partial(data.one_epoch, self._draw.size, self.parameters[0])
            return objective.backward_over(epoch, data.population, PLAIN, NOBODY)

    def by_block(self) -> BlockGradients:
        order, batch = self._data.order, self._draw.batch
        blocks = torch.from_numpy(order.block_of[batch.ids.numpy()])
        if batch.size % order.block:  # the short block must come last
            rows = (blocks == order.size // order.block).argsort(stable=True)
            batch, blocks = batch.rows(rows), blocks[rows]
        watchers = Watchers(task=self._task)
        loss, gradients = self._objective.block_gradients(batch, order.block, watchers)
        return BlockGradients(loss, blocks[:: order.block].tolist(), gradients)

    def mean_of(self, stacked: ByParameter, common: ByParameter) -> None:
        super().mean_of(stacked, {})
        if self._meter is not None:
            self._meter.take_gradients(self._objective.model, stacked, self._draw.batch.size)
        self._complete(common, self._meter)

    def _complete(self, common: ByParameter, meter: NoiseMeter | None) -> None:
        """Add the common part to `.grad`, once the meter has seen the part that varies."""
        scale = self._objective.scale
        if isinstance(scale, Tensor):
            common = {parameter: part * scale for parameter, part in common.items()}
        if meter is not None:
            meter.record_gradient(scale, self._with_penalty(common, scale))
        add_to_gradients(common)
