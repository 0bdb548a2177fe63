"""A pretrained model's new last layer, fitted before anything else trains.

A random one would take many steps to learn, and its gradients would meanwhile spoil the features.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from noisebatch.data.batch import Batch
from noisebatch.formats.files import transient_bar
from noisebatch.tensors.norms import widen
from noisebatch.tensors.sandbox import state_restored

HEAD_IMAGES, HEAD_BATCH = 2048, 32
MOST_ITERATIONS = 100
LOGIT_SPREAD = 8.0


def fit_head(model: Any, batches: Iterable[Batch]) -> None:
    """Set a timm model's classifier to a logistic regression on the features of these images."""
    head = model.get_classifier()
    if not isinstance(head, nn.Linear) or head.bias is None or not head.weight.requires_grad:
        return
    features, labels = _features(model, head, batches)
    mean = features.mean(0)
    scale = (features - mean).square().sum(1).mean().sqrt().clamp(min=1e-12)
    weight, bias = _logistic_regression((features - mean) / scale, labels, head.out_features)
    with torch.no_grad():
        head.weight.copy_(weight / scale)
        head.bias.copy_(bias - weight @ mean / scale)


@torch.no_grad()
def _features(model: nn.Module, head: nn.Module, batches: Iterable[Batch]) -> tuple[Tensor, Tensor]:
    """What reaches the head in evaluation mode, and the labels."""
    features, labels = [], []
    hook = head.register_forward_pre_hook(lambda _, given: features.append(given[0]))
    with (
        hook,
        state_restored(model),
        transient_bar("Fitting the last layer", unit=" images") as bar,
    ):
        model.eval()
        for batch in batches:
            model(batch.inputs)
            labels.append(batch.targets)
            bar.update(batch.size)
    return widen(torch.cat(features)), torch.cat(labels)


def _logistic_regression(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """For features of about unit length. A Gaussian prior keeps few images from overfitting."""
    weight = features.new_zeros(classes, features.shape[1], requires_grad=True)
    bias = features.new_zeros(classes, requires_grad=True)
    solver = torch.optim.LBFGS([weight, bias], 1, MOST_ITERATIONS, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        solver.zero_grad()
        logits = functional.linear(features, weight, bias)
        prior = (weight.square().sum() + bias.square().sum()) / (2 * LOGIT_SPREAD**2)
        loss = functional.cross_entropy(logits, labels, reduction="sum") + prior
        loss.backward()
        return loss

    solver.step(objective)
    return weight.detach(), bias.detach()
