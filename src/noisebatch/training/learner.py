"""The LightningModule. `training_step` is the method: split, measure, step, resize."""

import math
from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import Any, cast

from lightning.pytorch import LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from noisebatch.data.module import Draw
from noisebatch.errors import Diverged
from noisebatch.models.linear import Linear
from noisebatch.optim.base import GradientOptimizer
from noisebatch.tensors.random_streams import random_streams_restored
from noisebatch.tensors.sandbox import weights_swapped
from noisebatch.training.budget import Spent
from noisebatch.training.objective import Objective, Watchers
from noisebatch.training.rates.rate import Rate
from noisebatch.training.rehearsal import rehearse
from noisebatch.training.resizer import BatchResizer
from noisebatch.training.step_source import StepSource
from noisebatch.training.task import Task

EVALUATION_BATCH = 256


class Learner(LightningModule):
    """Owns the loss and the update. Its callback, the resizer, measures and resizes.

    Attributes:
        average: the mean of the iterates (Polyak), if that is what the run delivers.
        chunk_size: the user's limit on the examples in one pass, if any.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        resizer: BatchResizer,
        optimizer: GradientOptimizer,
        rate: Rate,
        *,
        clip: float | None = None,
        average: bool = False,
        chunk_size: int | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model, self.task, self.resizer, self.data = model, task, resizer, resizer.data
        self.optimizer, self.rate, self.budget, self.clip = optimizer, rate, rate.budget, clip
        self.task_modules = nn.ModuleList(task.modules)  # so that they follow the device and type
        self.average = AveragedModel(model, use_buffers=True) if average else None
        self.chunk_size, self.spent = chunk_size, Spent()
        self._saved_chunk: int | None = None

    def training_step(self, draw: Draw) -> dict[str, Any]:
        """One batch. Returns its figures, which Lightning hands to the callbacks that log them."""
        resizer, objective, optimizer = self.resizer, self.objective, self.optimizer
        evaluations, progress = objective.grad_evals, self.budget.progress(self.spent)
        rate = self.rate(self.spent, draw.wanted, resizer.decider.gain(draw.wanted), draw.cut)
        optimizer.set_rate(rate)

        # Split: the optimizer takes its gradient, while the meter watches each micro-batch.
        watchers = Watchers(meter=resizer.split(objective, draw.batch), task=self.task)
        source = StepSource(objective, self.data, draw, watchers, optimizer, progress)
        loss = optimizer.fill_gradient(source).item()
        if not math.isfinite(loss):
            raise Diverged(f"the loss is {loss} at step {self.spent.steps + 1}")

        # Measure: σ² and SNR, before clipping changes the gradient.
        reading = resizer.measure(objective.scale)

        # Step.
        self._update_weights()

        # Resize: the reading sets the very next batch.
        figures = resizer.resize(reading)

        evaluations = int(sum(self.data.ranks.gather(objective.grad_evals - evaluations)[0]))
        self.spend(steps=1, samples=draw.size, grad_evals=evaluations)
        figures |= {"batch_size": draw.size, "lr": rate, "loss": loss} | self.task.figure()
        return {"figures": figures}

    def _update_weights(self) -> None:
        cast(LightningOptimizer, self.optimizers()).step()
        if self.data.ranks.count > 1:
            self.data.ranks.follow_leader(list(self.model.buffers()))
        if self.average is not None:
            self.average.update_parameters(self.model)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Clip, now that Lightning has removed any loss scale."""
        if self.clip is not None:
            nn.utils.clip_grad_norm_(self.objective.parameters, self.clip)

    def spend(self, **amounts: float) -> None:
        self.spent = self.spent.plus(**amounts)

    def configure_optimizers(self) -> Optimizer:
        return self.optimizer

    def on_fit_start(self) -> None:
        """Rehearse a step, now that the model has its device and its precision."""
        precision = self.trainer.precision_plugin
        with precision.forward_context():
            plan = rehearse(self.model, self.task, self.resizer, self.chunk_size, self._saved_chunk)
        scaler = getattr(precision, "scaler", None)
        self.objective = Objective(self.model, self.task.loss, self.data.ranks, plan, scaler)

    def output(self) -> AbstractContextManager[None]:
        """Put in place the weights that the run delivers, which may be an average."""
        if self.average is None:
            return weights_swapped(self.optimizer.output())
        own, means = ([*m.parameters(), *m.buffers()] for m in (self.model, self.average.module))
        return weights_swapped(dict(zip(own, means, strict=True)))

    @property
    def is_linear(self) -> bool:
        return isinstance(self.model, Linear)

    def evaluate(self, split: str, most: int | None = None) -> dict[str, float]:
        """The loss and the metric of the weights in place, on a split or on `most` of it."""
        if split not in self.data.splits.by_name:
            return {}
        size = min(self.objective.chunks.size or EVALUATION_BATCH, EVALUATION_BATCH)
        batches = self.data.in_order(split, size, next(self.parameters()), most)
        with random_streams_restored(), self.trainer.precision_plugin.forward_context():
            loss = self.objective.evaluate(batches, Watchers(task=self.task))
        return {f"{split}_{name}": v for name, v in ({"loss": loss} | self.task.figure()).items()}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["spent"] = asdict(self.spent)
        checkpoint["chunk_size"] = self.objective.chunks.size

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.spent, self._saved_chunk = Spent(**checkpoint["spent"]), checkpoint["chunk_size"]
