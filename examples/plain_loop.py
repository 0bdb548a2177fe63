"""Let the noise choose the batch of a plain PyTorch loop. Only the call of `adapt` is new."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import noisebatch

torch.manual_seed(0)
images, labels = (torch.as_tensor(array) for array in load_digits(return_X_y=True))
loader = DataLoader(TensorDataset(images.float() / 16, labels), batch_size=32, shuffle=True)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=10 * len(loader))

loader = noisebatch.adapt(model, optimizer, loader, scheduler=scheduler)
for epoch in range(10):
    for inputs, targets in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        scheduler.step()
    print(f"epoch {epoch}: batch {loader.batch_size}, noise scale {loader.noise_scale:.0f}")
