"""The LightningModule. `training_step` is the method: split, measure, step, resize."""

from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import Any, NamedTuple, cast

from lightning.pytorch import LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from noisebatch.data.module import Draw
from noisebatch.models.linear import Linear
from noisebatch.noise.engines.one_pass import uncompiled
from noisebatch.optim.base import GradientOptimizer
from noisebatch.tensors.random_streams import random_streams_restored
from noisebatch.tensors.sandbox import weights_swapped
from noisebatch.training.budget import Spent, Stopwatch
from noisebatch.training.objective import Objective, Watchers
from noisebatch.training.rates.rate import Rate
from noisebatch.training.rehearsal import rehearse
from noisebatch.training.resizer import BatchResizer
from noisebatch.training.step_message import StepMessage
from noisebatch.training.step_source import StepSource
from noisebatch.training.task import Task

EVALUATION_BATCH = 256


class Step(NamedTuple):
    """What the host knows of a step at its end, and the message that brings the rest."""

    spent: Spent
    figures: dict[str, float]
    message: StepMessage


class Learner(LightningModule):
    """Owns the loss and the update. Its callback, the resizer, measures and resizes.

    Attributes:
        average: the mean of the iterates (Polyak), if that is what the run delivers.
        chunk_size: the user's limit on the examples in one pass, if any.
        stop_signal: the one that this rank has received, or 0.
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
        self.stopwatch, self.stop_signal = Stopwatch(), 0
        self._saved_chunk: int | None = None

    def training_step(self, draw: Draw) -> dict[str, Any]:
        """One batch. Lightning hands what it returns to the callbacks that log it."""
        resizer, objective, optimizer = self.resizer, self.objective, self.optimizer
        evaluations, progress = objective.grad_evals, self.budget.progress(self.spent)
        rate = self.rate(self.spent, draw.wanted, resizer.decider.gain(draw.wanted), draw.cut)
        optimizer.set_rate(rate)

        # Split: the optimizer takes its gradient, while the meter watches each micro-batch.
        watchers = Watchers(meter=resizer.split(objective, draw.batch), task=self.task)
        source = StepSource(objective, self.data, draw, watchers, optimizer, progress)
        message = self._message(loss=optimizer.fill_gradient(source))

        # Measure: σ² and SNR, before clipping changes the gradient. Only this waits for a GPU.
        reading = resizer.measure(objective.scale, message)

        # Step.
        self._update_weights()

        # Resize: the reading sets the very next batch.
        figures = resizer.resize(reading, self.device) | {"batch_size": draw.size, "lr": rate}

        self.spend(steps=1, samples=draw.size, grad_evals=objective.grad_evals - evaluations)
        return {"step": Step(self.spent, figures, message.send())}

    def _message(self, loss: Tensor) -> StepMessage:
        sums, seconds = self.task.score.sums(), self.stopwatch.lap()
        return StepMessage(self.data.ranks, loss, sums, seconds, self.stop_signal)

    def request_stop(self, number: int) -> None:
        self.stop_signal = number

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
        self.data.serve(self.device)
        self.resizer.meter.meet(self.model)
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
        precision = self.trainer.precision_plugin.forward_context()
        with random_streams_restored(), precision, uncompiled():
            loss = self.objective.evaluate(batches, Watchers(task=self.task))
        figure = self.task.figure(
            map(sum, self.data.ranks.gather(*self.task.score.sums().tolist()))
        )
        return {f"{split}_{name}": value for name, value in ({"loss": loss} | figure).items()}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["spent"] = asdict(self.spent)
        checkpoint["chunk_size"] = self.objective.chunks.size

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.spent, self._saved_chunk = Spent(**checkpoint["spent"]), checkpoint["chunk_size"]
