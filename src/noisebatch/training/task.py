"""The loss and the metric: the user's own, or those that suit the targets."""

import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import MeanSquaredError, Metric

from noisebatch.config.build import Settings, as_input_error, build_custom, factory
from noisebatch.data.preparation import in_own_units
from noisebatch.data.spec import IGNORED, DataSpec
from noisebatch.errors import InputError
from noisebatch.tensors.norms import widen
from noisebatch.tensors.transfer import constant
from noisebatch.training.model.outputs import gives_probabilities, logits_of
from noisebatch.training.scores import Accuracy, OwnMetric, RootMeanSquare, Score


def is_softmax_loss(criterion: Any) -> bool:
    function = getattr(criterion, "func", None)
    return type(criterion) is nn.CrossEntropyLoss or function is functional.cross_entropy


def _takes_indices(criterion: Any) -> bool:
    """Whether the loss is a cross-entropy. Another, such as a margin loss, keeps −1 and +1."""
    kinds = (nn.CrossEntropyLoss, nn.NLLLoss, nn.BCELoss, nn.BCEWithLogitsLoss)
    function = getattr(getattr(criterion, "func", None), "__name__", "")
    return isinstance(criterion, kinds) or "cross_entropy" in function or function == "nll_loss"


def _as_indices(signs: Tensor) -> Tensor:
    return signs.masked_fill(signs == -1, 0)


class ClassLoss(nn.CrossEntropyLoss):
    """Cross-entropy, which is binary where the model gives one output for each target."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = classes

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if input.shape != target.shape:
            return super().forward(input, target)
        if target.ndim == 2 and target.shape[1] > 1:
            raise InputError(
                "loss._target_ must be set for a row of targets: torch.nn.CrossEntropyLoss if "
                "they are one-hot, or torch.nn.BCEWithLogitsLoss if they are separate labels"
            )
        if self.classes > 2:
            raise InputError(f"model: it gives one output, and the data has {self.classes} classes")
        return functional.binary_cross_entropy_with_logits(input, target)


class ScaledSquares(nn.MSELoss):
    """The mean squared error in standard deviations, so that one rate suits any units.

    A linear model takes a `part` of one half, which ridge and lasso penalties are set against.
    """

    def __init__(self, std: list[float], part: float) -> None:
        super().__init__()
        self.std, self.part = tuple(std), part

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        std = constant(self.std, input).reshape(input.shape[1:] if len(self.std) > 1 else ())
        return super().forward(input / std, target / std) * self.part


def align(outputs: Any, targets: Tensor, tokens: bool) -> tuple[Any, Tensor]:
    """Shape outputs and targets as torch's losses expect, so that none is silently broadcast."""
    if not isinstance(outputs, Tensor):
        return outputs, targets
    if outputs.numel() == targets.numel():
        return outputs.reshape(targets.shape), targets
    if targets.is_floating_point():
        return outputs, targets
    if outputs.ndim == targets.ndim == 2 and targets.shape[1] == 1:
        return outputs, targets[:, 0]
    if outputs.shape[:-1] == targets.shape and (tokens or outputs.shape[2:] != targets.shape[1:]):
        return outputs.flatten(0, -2), targets.flatten()  # one prediction for each token
    return outputs, targets


@dataclass(frozen=True)
class Task:
    spec: DataSpec
    criterion: Callable[[Any, Tensor], Tensor]
    score: Score
    metric_name: str

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        if self.spec.signed and _takes_indices(self.criterion):
            targets = _as_indices(targets)
        outputs, targets = self._aligned(outputs, targets, self.criterion)
        if isinstance(outputs, Tensor) and outputs.shape == targets.shape:
            if is_softmax_loss(self.criterion) and targets[0].numel() == 1:
                raise InputError("loss: one output needs torch.nn.BCEWithLogitsLoss, not a softmax")
            targets = targets.to(widen(outputs).dtype)  # binary labels, for one
            outputs = widen(outputs)
        return self.criterion(outputs, targets)

    def observe(self, outputs: Any, targets: Tensor) -> None:
        targets = _as_indices(targets) if self.spec.signed else targets
        outputs, targets = self._aligned(outputs, targets, self._metric)
        self.score.update(widen(outputs) if isinstance(outputs, Tensor) else outputs, targets)

    def _aligned(self, outputs: Any, targets: Tensor, reader: Any) -> tuple[Any, Tensor]:
        """A `reader` of the user's own gets all that the model gave."""
        home = getattr(getattr(reader, "func", reader), "__module__", None) or ""
        if home.partition(".")[0] in ("torch", "torchmetrics", "noisebatch"):
            outputs = logits_of(outputs)
        return align(in_own_units(outputs, self.spec), targets, self.spec.kind == "text")

    def figure(self, score_sums: Iterable[float]) -> dict[str, float]:
        """The metric under its name, from the score's sums over all ranks."""
        return {self.metric_name: self.score.value(*score_sums)}

    @property
    def modules(self) -> list[nn.Module]:
        return [part for part in (self.criterion, self._metric) if isinstance(part, nn.Module)]

    @property
    def _metric(self) -> Metric | Score:
        return self.score.metric if isinstance(self.score, OwnMetric) else self.score

    @property
    def is_plain_mean(self) -> bool:
        """Whether the loss is known to be a mean over examples, and so to survive chunking."""
        known = type(self.criterion).__module__ in (nn.MSELoss.__module__, __name__)
        return known and getattr(self.criterion, "reduction", None) in ("mean", "batchmean")


def build_task(settings: Settings, spec: DataSpec, linear_loss: str | None = None) -> Task:
    criterion = _criterion(settings["loss"], spec, linear_loss)
    node = settings["metric"]
    if node["_target_"] is None:
        if spec.classes is None:
            return Task(spec, criterion, RootMeanSquare(), "rmse")
        ignored = getattr(criterion, "ignore_index", IGNORED)
        threshold = 0.5 if gives_probabilities(settings) else 0.0
        accuracy = Accuracy(ignored, threshold, is_softmax_loss(criterion))
        return Task(spec, criterion, accuracy, "accuracy")
    metric = build_custom(node, "metric")
    if not isinstance(metric, Metric):
        raise InputError(f"metric._target_: {node['_target_']} is not a torchmetrics Metric")
    name = _name_of(metric, node["_target_"]) if node["name"] == "auto" else node["name"]
    return Task(spec, criterion, OwnMetric(metric), name)


def _criterion(node: Settings, spec: DataSpec, linear_loss: str | None) -> Any:
    if node["_target_"] is None:
        if linear_loss == "logistic":
            return nn.BCEWithLogitsLoss()
        if spec.classes is not None:
            return ClassLoss(len(spec.classes))
        if spec.target_scale is None and linear_loss is None:
            return nn.MSELoss()
        std = spec.target_scale[1] if spec.target_scale else [1.0]
        return ScaledSquares(std, 0.5 if linear_loss else 1.0)
    loss = factory(node, "loss")
    with as_input_error(f"loss._target_={node['_target_']}"):
        for name in loss.keywords.keys() & {"weight", "pos_weight"}:  # given as lists
            loss.keywords[name] = torch.as_tensor(loss.keywords[name], dtype=torch.float32)
        return loss() if inspect.isclass(loss.func) else loss


def _name_of(metric: Metric, target: str) -> str:
    if isinstance(metric, MeanSquaredError) and not metric.squared:
        return "rmse"
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", target.rpartition(".")[2]).lower()
