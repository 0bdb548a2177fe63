"""`optimizer.lr=auto`: short trial runs, which leave no trace but their choice."""

import copy
import math
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from noisebatch.control import Decider, FixedController
from noisebatch.control.rate_search import (
    LEAST_STEPS,
    MOST_STEPS,
    PILOT_SHARE,
    examples_to_judge,
    has_blown_up,
    search_rate,
)
from noisebatch.errors import Stopped
from noisebatch.formats.files import transient_bar
from noisebatch.tensors.random_streams import random_streams_restored
from noisebatch.tensors.sandbox import state_restored
from noisebatch.training.budget import Budget
from noisebatch.training.learner import Learner
from noisebatch.training.resizer import BatchResizer

NEVER, HARMLESS_RATE = 1 << 60, 1e-8


def choose_rate(learner: Learner, start: float) -> None:
    """Give the learner the rate that its pilots point to."""
    began, pilots = time.perf_counter(), _Pilots(learner)
    with transient_bar("Trying rates", unit=" pilots") as bar:
        found = search_rate(pilots.loss_at, start, bar.update)
    seconds = learner.data.ranks.largest(time.perf_counter() - began)
    losses = [[rate, loss if math.isfinite(loss) else None] for rate, loss in found.losses.items()]
    lr = found.for_whole_run(pilots.steps, learner.resizer.decider.job.normalized)
    learner.adopt(lr, {"seconds": seconds, "grad_evals": pilots.spent, "losses": losses})


class _Pilots:
    """All see the same batches, and take as many steps as the first that came to its end.

    Attributes:
        spent: the gradients that they have computed.
        steps: in the latest that came to its end.
    """

    def __init__(self, learner: Learner) -> None:
        self._learner, self.spent, self.steps = learner, 0, 0
        self._budget = learner.budget.part(PILOT_SHARE, LEAST_STEPS, MOST_STEPS)
        self._weights = copy.deepcopy(learner.state_dict())
        self._precision = learner.trainer.precision_plugin
        self._loss_scale = self._precision.state_dict()
        self._batch = self._fixed_batch()

    def loss_at(self, rate: float) -> float:
        """On validation data or, if there is none, in the last third of the pilot."""
        learner, budget = self._learner, self._budget
        own = learner.resizer.decider
        decider = Decider(own.controller, own.every)
        if self._batch is not None:
            decider = Decider(FixedController(batch_size=self._batch), NEVER)
        with self._leaving_no_trace(rate, budget, decider):
            losses = list(self._train())
            self.spent += learner.spent.grad_evals
            if has_blown_up(losses[-1], losses[0]):
                return math.inf
            self.steps = len(losses)
            if "seconds" in budget.limits:
                self._budget = Budget({"steps": len(losses)})
            with learner.output():
                figures = learner.evaluate("val", examples_to_judge(learner.spent.samples))
        return figures.get("val_loss", statistics.fmean(losses[-len(losses) // 3 :]))

    def _train(self) -> Iterator[float]:
        learner, data, first = self._learner, self._learner.data, None
        learner.resizer.on_train_start()
        learner.stopwatch.lap()
        while learner.budget.progress(learner.spent) < 1:
            with self._precision.train_step_context():
                step = learner.training_step(data.transfer_batch_to_device(data.draw()))["step"]
            numbers = step.message.receive()
            if numbers.stop_signal:
                raise Stopped("while trying rates", numbers.stop_signal)
            learner.spend(seconds=numbers.seconds)
            yield numbers.loss
            if has_blown_up(numbers.loss, first := numbers.loss if first is None else first):
                return

    @contextmanager
    def _leaving_no_trace(self, lr: float, budget: Budget, decider: Decider) -> Iterator[None]:
        learner, own = self._learner, self._learner.resizer
        rate = replace(learner.rate, lr=lr, budget=budget)
        decider.serve(own.decider.job)
        try:
            with (
                random_streams_restored(),
                state_restored(learner.model),
                state_restored(learner.task_modules),
                learner.trying(rate, BatchResizer(replace(own.meter), decider, own.data)),
            ):
                yield
        finally:
            learner.start_again_from(self._weights)
            learner.data.rewind()
            self._precision.load_state_dict(self._loss_scale)

    def _fixed_batch(self) -> int | None:
        """The batch that the rate will belong to. None if the pilots' own controller sets it."""
        own = self._learner.resizer.decider
        if own.controller.coupling != "none" or len(set(own.controller.bounds)) == 1:
            return round(own.controller.first_size)
        if not own.timing:
            return None
        decider = Decider(own.controller, NEVER)
        with self._leaving_no_trace(HARMLESS_RATE, Budget({"steps": MOST_STEPS}), decider):
            next((loss for loss in self._train() if not decider.timing), None)
            self.spent += self._learner.spent.grad_evals
        return decider.batch_size
