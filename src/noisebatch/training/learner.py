"""The LightningModule. `training_step` is the method: split, measure, step, resize."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, replace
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
from noisebatch.training.budget import Budget, Spent, Stopwatch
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
        pilots: what the search for the rate cost and showed, if there was one.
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
        self.optimizer, self.rate, self.clip = optimizer, rate, clip
        self._first_state = copy.deepcopy(optimizer.state)  # as yet of no parameter
        self.pilots: dict[str, Any] | None = None
        self.task_modules = nn.ModuleList(task.modules)  # so that they follow the device and type
        self.average = AveragedModel(model, use_buffers=True) if average else None
        self.chunk_size, self.spent = chunk_size, Spent()
        self.stopwatch, self.stop_signal = Stopwatch(), 0
        self._saved_chunk: int | None = None

    def training_step(self, draw: Draw) -> dict[str, Any]:
        """One batch. Lightning hands what it returns to the callbacks that log it."""
        resizer, objective, optimizer = self.resizer, self.objective, self.optimizer
        evaluations, progress = objective.grad_evals, self.budget.progress(self.spent)
        rate = self._tune_optimizer(draw)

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

    def _tune_optimizer(self, draw: Draw) -> float:
        """Returns the step's rate."""
        decider, batch = self.resizer.decider, draw.wanted
        self.optimizer.set_batch(batch / decider.controller.reference_batch)
        cost = decider.costs.get("step_cost")
        return self.rate.apply(self.spent, batch, decider.gain(batch), draw.cut, cost)

    @property
    def budget(self) -> Budget:
        return self.rate.budget

    @contextmanager
    def trying(self, rate: Rate, resizer: BatchResizer) -> Iterator[None]:
        """Take steps on the side, which count for nothing."""
        own = self.rate, self.resizer, self.spent
        self.rate, self.resizer, self.spent = rate, resizer, Spent()
        try:
            yield
        finally:
            self.rate, self.resizer, self.spent = own

    def adopt(self, lr: float, pilots: dict[str, Any]) -> None:
        """Train at the rate that these pilots have found, in the time that they have left."""
        budget = self.budget.less_seconds(pilots["seconds"])
        self.rate, self.pilots = replace(self.rate, lr=lr, budget=budget), pilots

    def halve_rate(self) -> None:
        self.rate = replace(self.rate, factor=self.rate.factor / 2)

    def start_again_from(self, weights: dict[str, Any]) -> None:
        self.load_state_dict(weights)
        self.optimizer.state.clear()
        self.optimizer.state.update(copy.deepcopy(self._first_state))
        self.zero_grad()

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
        checkpoint["rate"] = {"lr": self.rate.lr, "factor": self.rate.factor, "pilots": self.pilots}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.spent, self._saved_chunk = Spent(**checkpoint["spent"]), checkpoint["chunk_size"]
        if chosen := checkpoint.get("rate"):
            self.rate = replace(self.rate, factor=chosen["factor"])
            if chosen["pilots"]:
                self.adopt(chosen["lr"], chosen["pilots"])
