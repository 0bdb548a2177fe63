"""Watch the noise under Fabric, with curves for TensorBoard. Only the call of `watch` is new."""

import torch
from lightning import Fabric
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import noisebatch

torch.manual_seed(0)
images, labels = (torch.as_tensor(array) for array in load_digits(return_X_y=True))
loader = DataLoader(TensorDataset(images.float() / 16, labels), batch_size=32, shuffle=True)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
fabric = Fabric()
fabric.launch()
(model, optimizer), loader = fabric.setup(model, optimizer), fabric.setup_dataloaders(loader)

with noisebatch.watch(model, optimizer, tensorboard="outputs/fabric") as monitor:
    for _ in range(3):
        for inputs, targets in loader:
            optimizer.zero_grad()
            fabric.backward(nn.functional.cross_entropy(model(inputs), targets))
            optimizer.step()
fabric.print(f"noise scale {monitor.noise_scale:.0f} → {monitor.recommendation}")
