"""What `advise`, Lightning's `lr_find` and Prodigy make of a task."""

import logging
import tempfile
import time
from pathlib import Path

import prodigyopt
import torch
from harness.application import run
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, Dataset

import noisebatch
from noisebatch.data.module import ResizableData
from noisebatch.data.preparation import prepare
from noisebatch.optim.adamw import AdamLike
from noisebatch.runs.folder import RunFolder
from noisebatch.training.assembly import model_to_train
from noisebatch.training.model.head import HEAD_BATCH, HEAD_IMAGES, fit_head
from noisebatch.training.reading import build_splits
from noisebatch.training.task import build_task


class Prodigy(AdamLike, prodigyopt.Prodigy):
    """For `optimizer._target_`."""


class Examples(Dataset):
    def __init__(self, splits):
        self.splits = splits

    def __len__(self):
        return self.splits.train.size

    def __getitems__(self, ids):
        batch = self.splits.train.fetch(torch.tensor(ids).numpy())
        return prepare(batch, self.splits.spec, torch.empty(0))[:2]


class Module(LightningModule):
    """The task as someone's own, with the weight decay of the best cell."""

    def __init__(self, job, cell):
        super().__init__()
        with tempfile.TemporaryDirectory() as folder:
            run(*job.settings, *str(cell).split(), "budget.steps=1", folder=folder)
            settings = RunFolder(Path(folder)).read_config()
        splits = build_splits(settings, None)
        self.model, self.task = (
            model_to_train(settings, splits, None),
            build_task(settings, splits.spec),
        )
        self.cell, self.lr = cell, 1e-3
        self.loader = DataLoader(Examples(splits), cell.batch, True, collate_fn=lambda batch: batch)
        if settings["model"]["name"] == "timm":
            images = ResizableData(splits, 0).in_order(
                "train", HEAD_BATCH, torch.empty(0), HEAD_IMAGES
            )
            fit_head(self.model, images)

    def training_step(self, batch):
        return self.task.loss(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        if self.cell.optimizer == "sgd":
            return torch.optim.SGD(
                self.parameters(), self.lr, 0.9, weight_decay=self.cell.decay, fused=True
            )
        return torch.optim.AdamW(
            self.parameters(), self.lr, weight_decay=self.cell.decay, fused=True
        )


def advised(job, cell):
    """The batch, the rate, and the seconds that it took to find them."""
    module = Module(job, cell)
    advice = noisebatch.advise(module, dataset=module.loader, seconds=job.seconds)
    return advice.batch, advice.lr, advice.seconds


def found_by_lightning(job, cell):
    """It finds no batch, so it is given the best cell's."""
    module = Module(job, cell)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer, start = (
            Trainer(accelerator="cpu", default_root_dir=folder, **quiet),
            time.perf_counter(),
        )
        rate = Tuner(trainer).lr_find(module, module.loader).suggestion()
    return cell.batch, rate or module.lr, time.perf_counter() - start
