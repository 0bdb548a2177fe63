"""A user's own Trainer, on as many devices as the argument says. Each rank saves what it saw."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import lightning as L
import own
import torch
from torch import nn
from torch.utils.data import DataLoader

from noisebatch import AdaptiveBatch, NoiseMonitor

devices, seen = int(sys.argv[1]), defaultdict(list)


class Module(L.LightningModule):
    def __init__(self, name):
        super().__init__()
        torch.manual_seed(0)
        self.name, self.net = name, own.Scaled(3)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def on_train_batch_end(self, *_):
        for key, value in self.trainer.callback_metrics.items():
            seen[f"{self.name} {key}"].append(value.item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


for name, callback in {
    "monitor": NoiseMonitor(8, every=1),
    "adaptive": AdaptiveBatch(50, micro_batch=8, coupling="noise"),
}.items():
    trainer = L.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy="ddp" if devices > 1 else "auto",
        use_distributed_sampler=False,
        precision=64,
        max_epochs=2,
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    rows = torch.arange(288).view(9, devices, -1)[:, trainer.global_rank].tolist()
    trainer.fit(Module(name), DataLoader(own.blobs(), batch_sampler=rows))
Path(f"{devices}_{trainer.global_rank}.json").write_text(json.dumps(seen))
