"""One step's batch, as the optimizer's first half sees it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from noisebatch.batch import Batch
from noisebatch.data.module import ResizableData
from noisebatch.objective import Objective, Observer
from noisebatch.optim.source import BlockGradients, Source
from noisebatch.tensors.sandbox import state_restored, weights_swapped
from noisebatch.tensors.terms import PLAIN, ByParameter, Term


class StepSource(Source):
    """Takes gradients from the objective, and keeps its meter informed."""

    def __init__(
        self,
        objective: Objective,
        data: ResizableData,
        batch: Batch,
        observe: Observer,
        progress: float,
    ) -> None:
        super().__init__(objective.parameters, None)
        self._objective, self._data, self._batch = objective, data, batch
        self._observe: Observer | None = observe
        self.progress = progress
        self.passes = data.drawn_size / data.population if data.population else 0.0

    def batch(self, terms: Sequence[Term] = PLAIN, measured: bool = True) -> Any:
        observe, self._observe = self._observe, None  # the metric counts each example once
        with nullcontext() if measured else self._objective.unmeasured():
            return self._objective.backward(self._batch, terms, observe)

    def full(self, weights: ByParameter) -> Any:
        objective, data = self._objective, self._data
        assert data.population is not None
        if objective.meter is not None:
            objective.meter.calibration.drop_pair()
        with objective.unmeasured(), state_restored(objective.model), weights_swapped(weights):
            return objective.backward_over(
                lambda: data.one_pass(self.parameters[0]), data.population
            )

    def by_block(self) -> BlockGradients:
        assert self._observe is not None
        order, batch = self._data.order, self._batch
        blocks = torch.from_numpy(order.block_of[batch.ids.numpy()])
        if batch.size % order.block:  # the short block must come last
            rows = (blocks == order.size // order.block).argsort(stable=True)
            batch, blocks = batch.rows(rows), blocks[rows]
        loss, gradients = self._objective.block_gradients(batch, order.block, self._observe)
        return BlockGradients(loss, blocks[:: order.block].tolist(), gradients)

    def mean_of(self, stacked: ByParameter) -> None:
        super().mean_of(stacked)
        if (meter := self._objective.meter) is not None:
            meter.take_gradients(self._objective.model, stacked, self._batch.size)

    def add(self, values: ByParameter, coefficient: float = 1.0) -> None:
        scale = self._objective.scale
        if values and (meter := self._objective.meter) is not None:
            meter.settle(scale)
        if isinstance(scale, Tensor):
            values = {parameter: value * scale for parameter, value in values.items()}
        super().add(values, coefficient)

    def conclude(self, penalized: Callable[[Tensor | float], ByParameter]) -> None:
        if (meter := self._objective.meter) is not None:
            meter.conclude(penalized(self._objective.scale), self._objective.scale)
