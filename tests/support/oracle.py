"""The noise statistics, computed in the plainest way: a float64 loop over micro-batches."""

import copy
from types import SimpleNamespace

import pytest
import torch


def flat_gradient(model, loss):
    parameters = [p for p in model.parameters() if p.requires_grad]
    model.zero_grad()
    loss.backward()
    return current_gradient(parameters)


def current_gradient(parameters):
    parts = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
    return torch.cat([part.flatten() for part in parts])


def statistics(gradients, weights, examples, population=None):
    gradients, weights = torch.stack(gradients).double(), torch.tensor(weights).double()
    weights = weights / weights.sum()
    mean = weights @ gradients
    variance = float(weights @ (gradients - mean).square().sum(1))
    example_variance = examples * variance / (len(gradients) - 1)
    correction = 1 / examples - (1 / population if population else 0)
    return SimpleNamespace(
        mean=mean,
        grad_norm=float(mean.norm()),
        grad_variance=variance,
        snr=float(mean @ mean) / (variance + 1e-8),
        example_variance=example_variance,
        signal=float(mean @ mean) - example_variance * correction,
    )


def of_shares(gradients, weights, sizes, population=None):
    """Where each micro-batch counts for its examples, whatever its weight in the loss."""
    parts = zip(gradients, weights, sizes, strict=True)
    scaled = [g.nan_to_num() * (w / sum(weights)) / (b / sum(sizes)) for g, w, b in parts]
    return statistics(scaled, sizes, sum(sizes), population)


def loop(model, loss_fn, inputs, targets, micro_batch, weight_of=None, axis=0, given=False):
    """`weight_of(targets)` is a micro-batch's weight in the loss; by default, its size.

    If it is `given` to noisebatch, it is also the micro-batch's weight in the variance.
    """
    model = copy.deepcopy(model).double()
    loss_fn = copy.deepcopy(loss_fn).double() if isinstance(loss_fn, torch.nn.Module) else loss_fn
    inputs, targets = (t.double() if t.is_floating_point() else t for t in (inputs, targets))
    pieces = (
        inputs.split(micro_batch, axis),
        targets.split(micro_batch, min(axis, targets.ndim - 1)),
    )
    gradients, weights = [], []
    for x, y in zip(*pieces, strict=True):
        gradients.append(flat_gradient(model, loss_fn(model(x), y.contiguous())))
        weights.append(float(weight_of(y)) if weight_of else x.shape[axis])
    if given:
        return statistics(gradients, weights, inputs.shape[axis])
    return of_shares(gradients, weights, [x.shape[axis] for x in pieces[0]])


def assert_matches(reading, expected, tolerance=1e-4):
    for name in ("grad_norm", "grad_variance", "snr", "example_variance"):
        assert getattr(reading, name) == pytest.approx(getattr(expected, name), rel=tolerance), name
    assert reading.signal == pytest.approx(expected.signal, abs=tolerance * expected.grad_norm**2)


def assert_gradient(model, expected, tolerance=1e-4):
    gradient = current_gradient([p for p in model.parameters() if p.requires_grad]).cpu().double()
    assert (gradient - expected.double()).norm() <= tolerance * expected.norm()
