"""The LightningModule. One step: gradient, clip, update."""

import math
from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from noisebatch.batch import Batch
from noisebatch.data.module import ResizableData
from noisebatch.data.splits import Split
from noisebatch.errors import Diverged
from noisebatch.models.linear import Linear
from noisebatch.objective import Objective
from noisebatch.optim.base import FirstHalf
from noisebatch.tensors.sandbox import random_streams_restored, weights_swapped
from noisebatch.training.budget import Spent
from noisebatch.training.rate import Rate
from noisebatch.training.step_source import StepSource
from noisebatch.training.task import Task

EVALUATION_BATCH = 256


class Learner(LightningModule):
    """Owns the loss and the update. Callbacks measure the gradient and resize the batch.

    Attributes:
        figures: the latest step's loss, metric, batch size and rate.
        average: the mean of the iterates (Polyak), if that is what the run delivers.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        data: ResizableData,
        optimizer: FirstHalf,
        rate: Rate,
        clip: float | None = None,
        average: bool = False,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model, self.task, self.data, self.budget = model, task, data, rate.budget
        self.optimizer, self.rate, self.clip = optimizer, rate, clip
        # Registered so that they follow the model's device and type.
        parts = (task.criterion, task.score)
        self.task_modules = nn.ModuleList(part for part in parts if isinstance(part, nn.Module))
        self.average = AveragedModel(model, use_buffers=True) if average else None
        self.objective = Objective(model, task.loss, data.ranks)
        self.objective.forget_observations = task.score.reset
        self.spent = Spent()
        self.figures: dict[str, float] = {}

    def configure_optimizers(self) -> Optimizer:
        return self.optimizer

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        size, progress = self.data.drawn_size, self.budget.share(self.spent)
        rate = self.rate(self.spent, self.data.wanted_size, self.data.cut)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        if scaler := getattr(self.trainer.precision_plugin, "scaler", None):
            self.objective.scale = scaler.scale(torch.ones((), device=self.device))

        self.task.score.reset()
        source = StepSource(self.objective, self.data, batch, self.task.observe, progress)
        self._loss: Tensor = self.optimizer.fill_gradient(source)
        self.figures = {"batch_size": size, "lr": rate}
        # Lightning's wrapper first runs `on_before_optimizer_step`: the callbacks', then ours.
        cast(LightningOptimizer, self.optimizers()).step()
        if self.data.ranks.count > 1:
            self.data.ranks.follow_leader(list(self.model.buffers()))
        if self.average is not None:
            self.average.update_parameters(self.model)

        self.spent.steps += 1
        self.spent.samples += size
        self.spent.grad_evals += int(sum(self.data.ranks.gather(self.objective.grad_evals)[0]))
        self.objective.grad_evals = 0

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        loss = self._loss.item()
        if not math.isfinite(loss):
            raise Diverged(f"the loss is {loss} at step {self.spent.steps + 1}")
        self.figures |= {"loss": loss, self.task.metric_name: float(self.task.score.compute())}
        if self.clip is not None:
            nn.utils.clip_grad_norm_(self.objective.parameters, self.clip)

    def output(self) -> AbstractContextManager[None]:
        """Put in place the weights that the run delivers, which may be an average."""
        if self.average is None:
            return weights_swapped(self.optimizer.output())
        own, means = ([*m.parameters(), *m.buffers()] for m in (self.model, self.average.module))
        return weights_swapped(dict(zip(own, means, strict=True)))

    def validate(self) -> dict[str, float]:
        """The validation figures and, for a linear model, the objective that it minimises."""
        figures = self.evaluate(self.data.splits.val, "val")
        if self.is_linear:
            loss = self.evaluate(self.data.splits.train, "train")["train_loss"]
            with self.output():
                figures["train_objective"] = loss + self.optimizer.penalty()
        return figures

    @property
    def is_linear(self) -> bool:
        return isinstance(self.model, Linear)

    def evaluate(self, split: Split | None, prefix: str) -> dict[str, float]:
        if split is None:
            return {}
        size = min(self.objective.chunk_size or EVALUATION_BATCH, EVALUATION_BATCH)
        batches = self.data.whole(split, size, next(self.parameters()))
        self.task.score.reset()
        precision = self.trainer.precision_plugin.forward_context()
        with random_streams_restored(), self.output(), precision:
            loss = self.objective.evaluate(batches, self.task.observe)
        score = float(self.task.score.compute())
        return {f"{prefix}_loss": loss, f"{prefix}_{self.task.metric_name}": score}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["spent"] = asdict(self.spent)
        checkpoint["chunk_size"] = self.objective.chunk_size

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.spent = Spent(**checkpoint["spent"])
        self.objective.chunk_size = checkpoint["chunk_size"]
