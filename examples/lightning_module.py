"""Let the noise choose the batch of an ordinary LightningModule. Only the callback is new."""

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import noisebatch


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


L.seed_everything(0)
images, labels = (torch.as_tensor(array) for array in load_digits(return_X_y=True))
loader = DataLoader(TensorDataset(images.float() / 16, labels), batch_size=32, shuffle=True)

adaptive = noisebatch.AdaptiveBatch()  # or noisebatch.NoiseMonitor(), to watch only
trainer = L.Trainer(max_epochs=10, callbacks=[adaptive])
trainer.fit(Classifier(), loader)
print(f"batch 32 → {adaptive.batch_size}, noise scale {adaptive.noise_scale:.0f}")
