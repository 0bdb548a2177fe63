"""Under BatchNorm: the variance that is read while training, over the true one.

    python benchmarks/batch_norm.py [IMAGE_FOLDER]

A small resnet trains on CIFAR-10. Over windows of steps, the readings' mean S is set against the
true one: the batch size times the variance of the gradient across independent batches, each at
the weights of a step in the window.
"""

import copy
import sys

import torch
from harness.application import cifar10
from torch import nn

from noisebatch import measure_noise
from noisebatch.data.module import ResizableData
from noisebatch.data.preparation import prepare
from noisebatch.models.resnet import ResNet

BATCH, WINDOW = 64, 60
WINDOW_STARTS = (0, 60, 300, 900, 1500)


def true_variance(model, draw):
    """An unbiased estimate from three fresh batches."""
    model, gradients = copy.deepcopy(model), []
    for inputs, targets in (draw() for _ in range(3)):
        model.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
    return BATCH * torch.stack(gradients).var(0).sum().item()


def main(path=None):
    torch.manual_seed(0)
    splits = cifar10(path)
    model = ResNet(splits.spec, widths=(8, 16, 32))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    def stream(seed):
        data = ResizableData(splits, seed)
        data.resize(BATCH)
        return lambda: prepare(data.draw().batch, splits.spec, next(model.parameters()))[:2]

    training, fresh, read, true = stream(0), stream(1), 0.0, 0.0
    print("| Steps | Read / true |\n|---|---|")
    for step in range(WINDOW_STARTS[-1] + WINDOW):
        optimizer.zero_grad()
        reading = measure_noise(model, nn.functional.cross_entropy, *training())
        if any(start <= step < start + WINDOW for start in WINDOW_STARTS):
            read, true = read + reading.example_variance, true + true_variance(model, fresh)
        if step + 1 - WINDOW in WINDOW_STARTS:
            print(f"| {step + 2 - WINDOW} to {step + 1} | {read / true:.2f} |", flush=True)
            read = true = 0.0
        optimizer.step()


if __name__ == "__main__":
    main(*sys.argv[1:])
