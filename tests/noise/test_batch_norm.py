"""BatchNorm in training mode: the step is a plain one, and the variance is that across batches."""

import copy
from unittest import mock

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

from noisebatch import measure_noise
from noisebatch.data.spec import DataSpec
from noisebatch.models.resnet import ResNet

IMAGES, LABELS = (torch.as_tensor(array) for array in load_digits(return_X_y=True))
IMAGES = IMAGES.float().view(-1, 1, 8, 8) / 16
MODELS = {
    "resnet": lambda: ResNet(DataSpec("image", [1, 8, 8], 10), widths=(8, 16)),
    "mlp": lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10)
    ),
}


def draw(size=64):
    ids = torch.randint(len(LABELS), (size,))
    return IMAGES[ids] + 0.3 * torch.randn(size, 1, 8, 8), LABELS[ids]


def gradient(model, inputs, targets):
    parts = torch.autograd.grad(cross_entropy(model(inputs), targets), list(model.parameters()))
    return torch.cat([part.flatten() for part in parts])


@pytest.mark.parametrize("size", [64, 70, 300])
@pytest.mark.parametrize("name", MODELS)
def test_the_gradient_and_the_running_statistics_are_those_of_a_plain_step(name, size, monkeypatch):
    monkeypatch.setattr("noisebatch.noise.rules.normalization.SMALL_MICRO_BATCH", 1 << 13)
    model = MODELS[name]().double()
    plain = copy.deepcopy(model)
    for _ in range(4):
        inputs, targets = draw(size)
        model.zero_grad()
        measure_noise(model, cross_entropy, inputs.double(), targets)
        measured = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        torch.testing.assert_close(measured, gradient(plain, inputs.double(), targets))
        torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("name", MODELS)
def test_the_variance_is_that_across_batches_early_and_late(name):
    model, read, true = MODELS[name](), [], []
    optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.9)
    for step in range(400):
        optimizer.zero_grad()
        reading = measure_noise(model, cross_entropy, *draw())
        if not 60 <= step < 340:
            twin = copy.deepcopy(model)
            true.append(
                64 * torch.stack([gradient(twin, *draw()) for _ in range(3)]).var(0).sum().item()
            )
            read.append(reading.example_variance)
        optimizer.step()
    for window in (slice(60), slice(60, None)):
        assert 1 / 1.3 < sum(read[window]) / sum(true[window]) < 1.3


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 3e-3), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("size", [64, 70])
def test_an_accelerator_reads_each_layer_as_the_cpu_does(
    size, precision, tolerance, layout, accelerator
):
    model = ResNet(DataSpec("image", [1, 8, 8], 10), widths=(16, 64)).to(memory_format=layout)
    twin, (inputs, targets) = copy.deepcopy(model).double(), draw(size)
    model.to(accelerator)
    for _ in range(2):  # the first pass finds the examples
        with mock.patch("noisebatch.tensors.device.HOSTS", {"cpu"}):
            expected = measure_noise(twin, cross_entropy, inputs.double(), targets, per_layer=True)
        with torch.autocast(accelerator, precision, enabled=precision is not None):
            batch = inputs.to(accelerator), targets.to(accelerator)
            reading = measure_noise(model, cross_entropy, *batch, per_layer=True)
        for name, layer in expected.layers.items():
            found = reading.layers[name]
            assert found.grad_norm == pytest.approx(layer.grad_norm, rel=tolerance), name
            assert found.grad_variance == pytest.approx(layer.grad_variance, rel=2 * tolerance), (
                name
            )
