"""The application's callback: split, measure, resize."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning.pytorch import Callback

from noisebatch.control import Decider
from noisebatch.data.batch import Batch
from noisebatch.data.module import ResizableData
from noisebatch.noise.meter import NoiseMeter
from noisebatch.noise.reading import Reading
from noisebatch.tensors.device import Scale, synchronize
from noisebatch.tensors.ranks import Pool
from noisebatch.training.curvature_probe import probe_curvature
from noisebatch.training.objective import Objective


@dataclass(eq=False)
class BatchResizer(Callback):
    """Splits a batch, estimates σ² and SNR, and sets the size of the very next batch."""

    meter: NoiseMeter
    decider: Decider
    data: ResizableData

    state_key = "noise"

    def on_train_start(self, *_: Any) -> None:
        self.data.resize(self.decider.batch_size)

    def split(self, objective: Objective, batch: Batch) -> NoiseMeter | None:
        """The meter that splits this step's passes into micro-batches, if it is to be measured."""
        due = self.decider.probing  # before an optimizer can move the weights
        self._probe = probe_curvature(objective, batch, self.data.population) if due else None
        return self.meter if self.decider.measuring else None

    def measure(self, scale: Scale, ranks: Pool) -> Reading | None:
        """How far the micro-batches' gradients lay apart. None if the step was not split."""
        size = self.decider.batch_size
        reading = self.meter.read(scale, self.data.population, ranks, examples=size)
        return reading and replace(reading, curvature=self._probe)

    def resize(self, reading: Reading | None, device: torch.device) -> dict[str, float]:
        """Let the decider choose the next batch. Returns the noise figures to log."""
        if self.decider.timing:
            synchronize(device)
        figures = self.decider.update(reading, slowest=self.data.ranks.largest)
        self.data.resize(self.decider.batch_size)
        return figures

    def state_dict(self) -> dict[str, Any]:
        return {"decider": self.decider.state_dict(), "meter": self.meter.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.decider.load_state_dict(state_dict["decider"])
        self.meter.load_state_dict(state_dict["meter"])
