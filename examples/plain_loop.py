"""Measure gradient noise in a plain PyTorch loop: `measure_noise` takes the place of `backward`."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import noisebatch

torch.manual_seed(0)
images, labels = (torch.as_tensor(array) for array in load_digits(return_X_y=True))
images = images.float() / 16
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

for epoch in range(5):
    readings = []
    for rows in torch.randperm(len(labels)).split(128):
        optimizer.zero_grad()
        readings.append(
            noisebatch.measure_noise(
                model, nn.CrossEntropyLoss(), images[rows], labels[rows], dataset_size=len(labels)
            )
        )
        optimizer.step()
    # One batch's signal is often negative, so add up before dividing.
    scale = sum(r.example_variance for r in readings) / sum(r.signal for r in readings)
    print(f"epoch {epoch}: loss {readings[-1].loss:.3f}, noise scale {scale:.0f}")
