"""The application's callback: split, measure, resize."""

from typing import Any, Protocol

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from noisebatch.callbacks.base import NoiseCallback
from noisebatch.control.base import Controller
from noisebatch.noise.meter import NoiseMeter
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
        self.control_with(controller)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.data.batch_size = self.batch_size

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.objective.meter = self.meter if self.measuring else None

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        self.absorb(self.meter.read(population=self.data.population))
        self.data.batch_size = self.batch_size
        self.steps += 1
