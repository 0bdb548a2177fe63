"""The callback that keeps the clock, validates, and writes each step's row."""

import math
from collections import Counter
from dataclasses import asdict
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from noisebatch.config.build import Settings
from noisebatch.errors import Diverged, InputError
from noisebatch.runs.folder import RunFolder
from noisebatch.runs.journal import COUNTERS, Journal
from noisebatch.tensors.device import synchronize
from noisebatch.training.evaluation import Evaluator
from noisebatch.training.health.fallback import Fallback
from noisebatch.training.health.trend import Trend
from noisebatch.training.health.verdict import Verdict, judge
from noisebatch.training.learner import Learner, Step


def columns(metric: str, linear: bool) -> list[str]:
    noise = ("grad_norm", "grad_variance", "snr", "noise_scale")
    names = [*COUNTERS, "loss", metric, *noise, "batch_size", "lr", "val_loss", f"val_{metric}"]
    if linear:
        names.append("train_objective")
    if len(set(names)) < len(names) or not metric.isidentifier():
        raise InputError(f"metric.name must be a word that no other column has, not {metric!r}")
    return names


class Recorder(Callback):
    """Writes each step's row, validates when that is due, and ends the run with its budget.

    Attributes:
        row: the figures of the latest step that has been written.
        stop_signal: one that some rank had received by then, or 0.
        held_out: the latest validation figures and, once the run has finished, the final ones.
        sizes: how many steps used each batch size.
    """

    state_key = "recorder"

    def __init__(self, learner: Learner, folder: RunFolder, settings: Settings) -> None:
        self.learner, self.folder, self.settings = learner, folder, settings
        self.columns = columns(learner.task.metric_name, learner.is_linear)
        self.evaluator = Evaluator(learner, settings)
        self.fallback = Fallback(learner, settings["optimizer"]["lr"] in ("auto", "budget"))
        self.trend = Trend()
        self.verdict: Verdict | None = None
        self.row: dict[str, float] = {}
        self.held_out: dict[str, float] = {}
        self.sizes: Counter[int] = Counter()
        self.first_loss: float | None = None
        self.journal: Journal | None = None
        self._lengths = [0, 0]
        self._validations = 0
        self.stop_signal = 0
        self._unwritten: Step | None = None

    @property
    def finished(self) -> bool:
        return self.learner.budget.progress(self.learner.spent) >= 1 or self.evaluator.gave_up

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.learner.data.ranks.leads:
            self.journal = Journal(self.folder, self.columns, self.settings, self._lengths)
        trainer.should_stop = self.finished
        self.learner.stopwatch.lap()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        self.catch_up()
        self._unwritten = step = outputs["step"]
        if step.message.has_arrived or self._is_validation_due:
            self.catch_up()

    def catch_up(self) -> None:
        """Write the row of a step whose numbers were left to arrive while the next one began."""
        if (step := self._unwritten) is None:
            return
        learner, numbers, self._unwritten = self.learner, step.message.receive(), None
        self.fallback.check(step.spent.steps, numbers.loss, self.first_loss)
        learner.spend(seconds=numbers.seconds)
        self.stop_signal = numbers.stop_signal
        is_validated = step.spent.steps == learner.spent.steps and self._is_validation_due
        figures = self._validate() if is_validated else {}
        spent, seconds = step.spent, round(learner.spent.seconds, 4)
        counters = (spent.steps, spent.samples, spent.grad_evals, seconds)
        figures |= {"loss": numbers.loss} | learner.task.figure(numbers.score_sums)
        self.row = dict(zip(COUNTERS, counters, strict=True)) | step.figures | figures
        self.sizes[int(self.row["batch_size"])] += 1
        if math.isfinite(numbers.loss):
            self.first_loss = numbers.loss if self.first_loss is None else self.first_loss
            if not self.fallback.is_high:
                self.trend.add(learner.budget.progress(spent), numbers.loss)
        if self.journal is not None:
            self.journal.write(self.row)
        if not math.isfinite(self.row.get("val_loss", 0)):
            problem = f"the validation loss is {self.row['val_loss']} at step {spent.steps}"
            if self.finished:
                raise Diverged(problem)
            self.fallback.recover(problem)
        learner.trainer.should_stop |= self.finished

    @property
    def _validations_due(self) -> int:
        progress = self.learner.budget.progress(self.learner.spent)
        return int(progress * self.settings["evaluation"]["times"] + 1e-9)

    @property
    def _is_validation_due(self) -> bool:
        return self._validations_due > self._validations or self.finished

    def _validate(self) -> dict[str, float]:
        """With the clock stopped."""
        learner = self.learner
        synchronize(learner.device)
        learner.spend(seconds=learner.data.ranks.gather(learner.stopwatch.lap())[0][0])
        self._validations = self._validations_due
        self.held_out = self.evaluator.validate(last=self.finished)
        if math.isfinite(self.evaluator.sampled_loss):
            self.trend.add_validation(self.evaluator.sampled_loss)
        learner.stopwatch.lap()
        return dict(self.held_out)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.finished:
            self.held_out = self.evaluator.final_figures(self.held_out)
            self.verdict = judge(self.learner, self.held_out, self.trend, self.first_loss or 0)

    def close(self) -> None:
        if self.journal is not None:
            self.journal.close()

    def state_dict(self) -> dict[str, Any]:
        return {
            "lengths": self.journal and self.journal.sync(),
            "validations": self._validations,
            "held_out": self.held_out,
            "sizes": dict(self.sizes),
            "first_loss": self.first_loss,
            "fallback": self.fallback.state_dict(),
            "trend": asdict(self.trend),
        } | self.evaluator.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._lengths, self._validations = state_dict["lengths"], state_dict["validations"]
        self.held_out, self.first_loss = state_dict["held_out"], state_dict["first_loss"]
        self.sizes = Counter(state_dict["sizes"])
        self.fallback.load_state_dict(state_dict.get("fallback", self.fallback.state_dict()))
        self.trend = Trend(**state_dict.get("trend", {}))
        self.evaluator.load_state_dict(state_dict)
