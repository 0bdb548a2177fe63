"""Noise-controlled training as a textbook would write it: the baseline of the benchmarks.

A DataLoader with torchvision transforms, the default memory layout, and a loop that flattens and
stacks the micro-batches' gradients.
"""

import time

import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms


def reference_cnn():
    layers, channels = [], 3
    for width in (32, 64, 128):
        layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
        channels = width
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 256), nn.ReLU(), nn.Linear(256, 10))


def measured_backward(model, loss_fn, inputs, targets, micro_batch=16):
    """Leave the batch's gradient in `.grad`, and return its norm, variance and SNR."""
    parameters, gradients = list(model.parameters()), []
    for x, y in zip(inputs.split(micro_batch), targets.split(micro_batch), strict=True):
        model.zero_grad()
        loss_fn(model(x), y).backward()
        gradients.append(torch.cat([p.grad.flatten() for p in parameters]))
    stacked = torch.stack(gradients)
    mean = stacked.mean(0)
    variance = (stacked - mean).square().sum(1).mean().item()
    for p, part in zip(parameters, mean.split([p.numel() for p in parameters]), strict=True):
        p.grad.copy_(part.view(p.shape))
    norm = mean.norm().item()
    return norm, variance, norm**2 / (variance + 1e-8)


class Images(Dataset):
    """Decoded pixels in memory, served as torchvision's CIFAR10 serves them."""

    def __init__(self, pixels, labels, mean, std):
        self.pixels, self.labels = pixels, labels
        self.transform = transforms.Compose(
            [transforms.ToTensor(), transforms.Normalize(mean, std)]
        )

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def examples_per_second(dataset, batch_size, steps, workers, device):
    model = reference_cnn().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    batches = iter(DataLoader(dataset, batch_size, shuffle=True, num_workers=workers))
    start = time.perf_counter()
    for _ in range(steps):
        inputs, targets = (each.to(device) for each in next(batches))
        measured_backward(model, nn.functional.cross_entropy, inputs, targets)
        optimizer.step()
    return steps * batch_size / (time.perf_counter() - start)
