"""The LightningModule. One step: gradient, clip, update."""

import math
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from noisebatch.data.module import ResizableData
from noisebatch.data.splits import Split
from noisebatch.errors import Diverged
from noisebatch.noise.sandbox import random_streams_restored
from noisebatch.objective import Batch, Objective
from noisebatch.training.budget import Budget, Spent
from noisebatch.training.task import Task

EVALUATION_BATCH = 256


class Learner(LightningModule):
    """Owns the loss and the update. Callbacks measure the gradient and resize the batch.

    Attributes:
        figures: the latest step's loss, metric, batch size and rate.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        data: ResizableData,
        budget: Budget,
        make_optimizer: Callable[[Iterable[Tensor]], Optimizer],
        rate_at: Callable[[float], float],
        clip: float | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model, self.task, self.data, self.budget = model, task, data, budget
        self.make_optimizer, self.rate_at, self.clip = make_optimizer, rate_at, clip
        # Registered so that they follow the model's device and type.
        parts = (task.criterion, task.score)
        self.task_modules = nn.ModuleList(part for part in parts if isinstance(part, nn.Module))
        self.objective = Objective(model, task.loss)
        self.spent = Spent()
        self.figures: dict[str, float] = {}

    def configure_optimizers(self) -> Optimizer:
        return self.make_optimizer(self.objective.parameters)

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        optimizer: Any = self.optimizers()
        rate = self._rate(batch.size)
        for group in optimizer.param_groups:
            group["lr"] = rate
        if scaler := getattr(self.trainer.precision_plugin, "scaler", None):
            self.objective.scale = scaler.scale(torch.ones((), device=self.device))

        self.task.score.reset()
        self._loss = optimizer.fill_gradient(self.objective, batch, self.task.observe)
        self.figures = {"batch_size": batch.size, "lr": rate}
        optimizer.step()  # first runs `on_before_optimizer_step`: the callbacks', then ours

        self.spent.steps += 1
        self.spent.samples += batch.size
        self.spent.grad_evals = self.objective.grad_evals

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        loss = self._loss.item()
        if not math.isfinite(loss):
            raise Diverged(f"the loss is {loss} at step {self.spent.steps + 1}")
        self.figures |= {"loss": loss, self.task.metric_name: float(self.task.score.compute())}
        if self.clip is not None:
            nn.utils.clip_grad_norm_(self.objective.parameters, self.clip)

    def _rate(self, batch_size: int) -> float:
        rate = self.rate_at(self.budget.share(self.spent.half_a_step_on(batch_size)))
        # A last batch that the budget cut short gives its examples no more weight than the others.
        return rate * min(1, batch_size / self.data.wanted_size)

    def evaluate(self, split: Split | None, prefix: str) -> dict[str, float]:
        if split is None:
            return {}
        size = min(self.objective.chunk_size or EVALUATION_BATCH, EVALUATION_BATCH)
        batches = self.data.whole(split, size, next(self.parameters()))
        self.task.score.reset()
        with random_streams_restored(), self.trainer.precision_plugin.forward_context():
            loss = self.objective.evaluate(batches, self.task.observe)
        score = float(self.task.score.compute())
        return {f"{prefix}_loss": loss, f"{prefix}_{self.task.metric_name}": score}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["spent"] = asdict(self.spent)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.spent = Spent(**checkpoint["spent"])
        self.objective.grad_evals = self.spent.grad_evals
