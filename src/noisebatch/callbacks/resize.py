"""The application's callback: split, measure, resize."""

import math
import time
from dataclasses import replace
from typing import Any, Protocol

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from noisebatch.batch import Batch
from noisebatch.callbacks.base import NoiseCallback
from noisebatch.control.base import Controller
from noisebatch.curvature import probe_curvature
from noisebatch.noise.meter import NoiseMeter
from noisebatch.noise.reading import Curvature
from noisebatch.objective import Objective


class Resizable(Protocol):
    batch_size: int

    @property
    def population(self) -> int | None: ...


class BatchResizer(NoiseCallback):
    """Measures the objective's gradient, and sets the size of the very next batch."""

    def __init__(
        self,
        objective: Objective,
        data: Resizable,
        controller: Controller,
        meter: NoiseMeter,
        every: int = 1,
    ) -> None:
        super().__init__(meter, every, controller.smoothing)
        self.objective, self.data = objective, data
        self.population = data.population
        self.control_with(controller)
        self._curvature: Curvature | None = None
        self._clock = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.see_optimizer(trainer.optimizers[0])
        self.data.batch_size = self.batch_size
        self._clock = time.perf_counter()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int
    ) -> None:
        assert self.controller is not None
        self.objective.meter = self.meter if self.measuring else None
        self._curvature, interval = None, -(-self.controller.probe_every // self.every) * self.every
        if interval and self.steps % interval == 0:
            self._curvature = probe_curvature(self.objective, batch, self.population)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        reading = self.meter.read(population=self.population)
        if reading is not None and self._curvature is not None:
            reading = replace(reading, curvature=self._curvature)
        self.absorb(reading)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        before, self._clock = self._clock, time.perf_counter()
        seconds = math.nan
        if self.controller is not None and self.controller.is_timing(self.control_state):
            seconds = max(self.objective.ranks.gather(self._clock - before)[0])
        self.end_step(seconds)
        self.data.batch_size = self.batch_size
