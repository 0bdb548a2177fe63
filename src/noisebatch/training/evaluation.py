"""Validation during a run, the best weights that it finds, and the final figures."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from noisebatch.config.build import Settings
from noisebatch.errors import InputError
from noisebatch.training.learner import Learner
from noisebatch.training.model.best import Best, copy_of_weights
from noisebatch.training.model.weights import Weights

LEAST_SAMPLE = 512
CHEAP_OBJECTIVE = 1 << 16  # a linear model goes over this many examples in a moment


class Evaluator:
    """Validations before the last read one fixed sample, so their figures can be compared.

    The sample is sized in examples, and not in seconds, so that a run repeats exactly.
    """

    def __init__(self, learner: Learner, settings: Settings) -> None:
        self.learner, self.settings, self.best = learner, settings, Best()
        self._sample_size: int | None = None
        self.sampled_loss = math.nan  # of the latest validation, on the sample
        self._figure, self._sign = "val_loss", 1
        if settings["patience"] and learner.data.splits.val is None:
            raise InputError("patience needs validation data; set data.val_fraction")
        if settings["best_by"] == "metric":
            if (higher := learner.task.score.higher_is_better) is None:
                raise InputError("metric: it does not set higher_is_better, so set best_by=loss")
            self._figure, self._sign = f"val_{learner.task.metric_name}", -1 if higher else 1

    @property
    def gave_up(self) -> bool:
        return bool(self.best.waited >= (self.settings["patience"] or math.inf))

    @property
    def delivers_best(self) -> bool:
        return self.settings["final_weights"] == "best" and self.best.weights is not None

    def validate(self, last: bool) -> dict[str, float]:
        """The validation figures and, for a linear model, the objective that it minimises."""
        learner, most = self.learner, self._most_examples()
        with learner.output():
            if figures := learner.evaluate("val", most):
                self.sampled_loss = figures["val_loss"]
                cost = (self._sign * figures[self._figure], figures["val_loss"])
                self.best = self.best.after(cost, learner.spent.steps, learner.model)
            if last or self.gave_up:
                if (
                    figures
                    and most
                    and most < (learner.data.splits.by_name["val"].size or math.inf)
                ):
                    figures = learner.evaluate("val")
                most = None
            return figures | self._objective(most)

    def _most_examples(self) -> int | None:
        if self._sample_size is None:
            self._sample_size = max(self.learner.spent.grad_evals, LEAST_SAMPLE)
        asked = self.settings["evaluation"]["examples"]
        return {"auto": self._sample_size, "all": None}.get(asked, asked)

    def _objective(self, most: int | None) -> dict[str, float]:
        """It is whole or absent, since that of a sample would not fall to the minimum."""
        learner, population = self.learner, self.learner.data.population or math.inf
        if not learner.is_linear or (most and population > max(most, CHEAP_OBJECTIVE)):
            return {}
        loss = learner.evaluate("train")["train_loss"]
        return {"train_objective": loss + learner.optimizer.penalty()}

    def final_figures(self, last_validation: dict[str, float]) -> dict[str, float]:
        """Those of the weights that the run delivers, on all the held-out data."""
        learner = self.learner
        with learner.output():
            if not self.delivers_best or self.best.step == learner.spent.steps:
                return last_validation | learner.evaluate("test")
            with self._best_in_place():
                return learner.evaluate("val") | self._objective(None) | learner.evaluate("test")

    @contextmanager
    def _best_in_place(self) -> Iterator[None]:
        assert self.best.weights is not None
        last = copy_of_weights(self.learner.model)
        self.learner.model.load_state_dict(self.best.weights)
        try:
            yield
        finally:
            self.learner.model.load_state_dict(last)

    def weights_by_file(self) -> dict[str, Weights]:
        """`model` is what the run delivers, and `best` or `last` is the other."""
        with self.learner.output():
            last = copy_of_weights(self.learner.model)
        if self.best.weights is None:
            return {"model": last}
        if self.delivers_best:
            return {"last": last, "model": self.best.weights}
        return {"best": self.best.weights, "model": last}

    def state_dict(self) -> dict[str, Any]:
        return {"best": dict(vars(self.best)), "sample_size": self._sample_size}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best, self._sample_size = Best(**state_dict["best"]), state_dict["sample_size"]
