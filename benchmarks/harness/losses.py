"""Small jobs on noisy digits whose losses are not plain means, and the truth about their noise."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

from noisebatch.data.spec import DataSpec
from noisebatch.models.resnet import ResNet
from noisebatch.noise.meter import NoiseMeter

IMAGES, LABELS = (torch.as_tensor(array) for array in load_digits(return_X_y=True))
IMAGES = IMAGES.float().view(-1, 1, 8, 8) / 16
BATCH = 64


class Job(NamedTuple):
    make: Callable[[], nn.Module]
    draw: Callable[[int], tuple]
    loss: Callable = functional.cross_entropy


def mlp(*middle, outputs=10):
    return nn.Sequential(
        nn.Flatten(-3), nn.Linear(64, 64), *middle, nn.ReLU(), nn.Linear(64, outputs)
    )


def digits(count):
    ids = torch.randint(len(LABELS), (count,))
    return IMAGES[ids] + 0.5 * torch.randn(count, 1, 8, 8), LABELS[ids]


def padded_sequences(count):
    images, labels = (each.unflatten(0, (count, 6)) for each in digits(6 * count))
    return images, labels.masked_fill(torch.arange(6) > torch.randint(6, (count, 1)), -100)


def mixed(count):
    images, labels = digits(count)
    part = torch.distributions.Beta(0.8, 0.8).sample()
    return tuple(t.lerp(t.flip(0), part) for t in (images, functional.one_hot(labels, 10).float()))


def two_views(count):
    images = IMAGES[torch.randint(len(LABELS), (count,)), None]
    return images + 0.3 * torch.randn(count, 2, 1, 8, 8), torch.arange(count)


def in_batch_negatives(outputs, partners):
    first, second = functional.normalize(outputs, dim=-1).unbind(1)
    return functional.cross_entropy(10 * first @ second.T, partners)


JOBS = {
    "plain mean": Job(mlp, digits),
    "padded tokens": Job(mlp, padded_sequences, lambda o, y: functional.cross_entropy(o.mT, y)),
    "class weights": Job(mlp, digits, nn.CrossEntropyLoss(torch.logspace(0, 1, 10))),
    "BatchNorm": Job(lambda: ResNet(DataSpec("image", [1, 8, 8], 10), widths=(8, 16)), digits),
    "in-batch negatives": Job(lambda: mlp(outputs=16), two_views, in_batch_negatives),
    "Mixup": Job(mlp, mixed),
}


def gradient(job, model, passes):
    batches = [job.draw(BATCH // passes) for _ in range(passes)]
    loss = sum(job.loss(model(x), y) for x, y in batches) / passes
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])


def noise_scales(job, model, optimizer, passes, steps):
    """Train, and give the noise scale that was read and the true one, after the first sixth."""
    meter, read, true = NoiseMeter(), [], []
    for step in range(steps):
        optimizer.zero_grad()
        for _ in range(passes):
            x, y = job.draw(BATCH // passes)
            with meter.watch(model, (x, y), alone=passes == 1) as begin_backward:
                begin_backward(loss := job.loss(model(x), y) / passes, 1 / passes)
                loss.backward()
        reading = meter.read()
        if step >= steps // 6:
            read.append((reading.example_variance, reading.signal))
        if step >= steps // 6 and step % 4 == 0:
            others = torch.stack([gradient(job, model, passes) for _ in range(8)])
            variance = others.var(0).sum().item()
            true.append((BATCH * variance, others.mean(0).square().sum().item() - variance / 8))
        optimizer.step()
    means = (
        [statistics.fmean(column) for column in zip(*rows, strict=True)] for rows in (read, true)
    )
    return [variance / signal for variance, signal in means]
