"""A small LightningModule that knows nothing of noisebatch, and its data."""

import torch
import torchmetrics
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(512, 6, generator=GENERATOR), torch.randint(3, (512,), generator=GENERATOR)


class Classifier(LightningModule):
    def __init__(self, *middle, optimizer=lambda p: torch.optim.SGD(p, 0.1, 0.9)):
        super().__init__()
        seed_everything(0, verbose=False)
        self.net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), *middle, nn.Linear(8, 3))
        self.make_optimizer = optimizer
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.seen, self.calls = [], 0

    def training_step(self, batch, batch_idx):
        ids, x, y = batch
        logits = self.net(x)
        self.seen += ids.tolist()
        self.calls += 1
        self.accuracy.update(logits, y)
        loss = functional.cross_entropy(logits, y)
        self.log("loss", loss, on_epoch=True)
        return {"loss": loss}

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", functional.cross_entropy(self.net(batch[1]), batch[2]))

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def loader(batch_size, size=512, **options):
    return DataLoader(TensorDataset(torch.arange(size), X[:size], Y[:size]), batch_size, **options)


def fit(module, data, *callbacks, val=None, ckpt_path=None, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    defaults = {"accelerator": "cpu", "max_epochs": 1, "enable_checkpointing": saves}
    trainer = Trainer(callbacks=list(callbacks), **(quiet | defaults | options))
    trainer.fit(module, data, val, ckpt_path=ckpt_path, weights_only=True)
    return trainer


class Readings(Callback):
    def __init__(self, noise):
        self.noise, self.all, self.sizes = noise, [], []

    def on_train_batch_end(self, trainer, *_):
        if self.noise.reading and not any(self.noise.reading is r for r in self.all[-1:]):
            self.all.append(self.noise.reading)
            self.sizes.append(self.noise.reading.batch_size)


def fp16(scale):
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))
