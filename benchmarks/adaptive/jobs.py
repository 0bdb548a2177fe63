"""Ordinary jobs, written as their frameworks' tutorials write them.

Each takes a `Trial`, and returns the model, its held-out sets, the seconds of training, and what
adapted the batch. The lines under `trial.adaptive` are all that differs.
"""

import tempfile
import time
from itertools import pairwise
from typing import Any, NamedTuple

import lightning as L
import torch
import transformers
from accelerate import Accelerator
from torch import distributed, nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, OneCycleLR
from torch.utils.data import DataLoader, DistributedSampler

import noisebatch.hf
from adaptive import data


class Trial(NamedTuple):
    batch: int
    rate: float
    seed: int
    adaptive: bool
    fashion: str
    cifar10: str


class Result(NamedTuple):
    """The scores are accuracies in percent, or losses."""

    validation: float
    test: float
    seconds: float
    last_batch: int | None


@torch.no_grad()
def _result(model, held_out, start, adapted: Any, by_loss=False):
    seconds, scores = time.perf_counter() - start, []
    for inputs, labels in (each.tensors for each in held_out):
        outputs = torch.cat([model.eval()(part) for part in inputs.split(500)]).flatten(0, -2)
        right = outputs.argmax(1) == labels.flatten()
        loss = cross_entropy(outputs, labels.flatten())
        scores.append(loss if by_loss else 100 * right.double().mean())
    return Result(*map(float, scores), seconds, getattr(adapted, "batch_size", None))


def _mlp(*widths):
    layers = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def plain_loop(trial, epochs=3):
    """An MLP on Fashion-MNIST, by SGD, with a schedule by epochs."""
    train, *held_out = data.fashion(trial.fashion)
    model, loader = _mlp(784, 128, 128, 10), DataLoader(train, trial.batch, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), trial.rate, momentum=0.9)
    scheduler, start = CosineAnnealingLR(optimizer, epochs), time.perf_counter()
    if trial.adaptive:
        loader = noisebatch.adapt(model, optimizer, loader, scheduler=scheduler)
    for _ in range(epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            cross_entropy(model(images), labels).backward()
            optimizer.step()
        scheduler.step()
    return _result(model, held_out, start, loader)


def lightning(trial, epochs=3):
    """A small MLP on Fashion-MNIST, by AdamW, with a linear decay by steps."""

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = _mlp(784, 128, 10)

        def training_step(self, batch, batch_idx):
            loss = cross_entropy(self.network(batch[0]), batch[1])
            self.log("train_loss", loss)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), trial.rate)
            scheduler = LinearLR(optimizer, 1, 0, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    (train, *held_out), module = data.fashion(trial.fashion), Module()
    adapted, start = noisebatch.AdaptiveBatch() if trial.adaptive else None, time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        trainer = L.Trainer(max_epochs=epochs, callbacks=adapted, default_root_dir=folder, **quiet)
        trainer.fit(module, DataLoader(train, trial.batch, shuffle=True))
    return _result(module.network, held_out, start, adapted)


class RowReader(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.head = nn.GRU(28, 64, batch_first=True), nn.Linear(64, 10)

    def forward(self, images):
        return self.head(self.rows(images.view(-1, 28, 28))[0][:, -1])


def fabric(trial, epochs=1):
    """A GRU that reads Fashion-MNIST's rows, by Adam, with clipping and one cycle by steps."""
    (train, *held_out), model = data.fashion(trial.fashion), RowReader()
    optimizer = torch.optim.Adam(model.parameters(), trial.rate)
    fabric, loader = L.Fabric(accelerator="cpu"), DataLoader(train, trial.batch, shuffle=True)
    scheduler = OneCycleLR(optimizer, trial.rate, total_steps=epochs * len(loader))
    (model, optimizer), loader = fabric.setup(model, optimizer), fabric.setup_dataloaders(loader)
    start = time.perf_counter()
    if trial.adaptive:
        loader = noisebatch.adapt(model, optimizer, loader, scheduler=scheduler)
    for _ in range(epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            fabric.backward(cross_entropy(model(images), labels))
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            scheduler.step()
    return _result(model, held_out, start, loader)


def accelerate(trial):
    """A small GPT-2 on characters, by AdamW, with warm-up and clipping. Its steps are large."""
    train, *held_out = data.characters(64, 16000)
    sizes = {"n_embd": 96, "n_layer": 2, "n_head": 4, "n_positions": 64, "vocab_size": 128}
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **drops))
    optimizer = torch.optim.AdamW(model.parameters(), trial.rate)
    loader, accelerator = DataLoader(train, trial.batch, shuffle=True), Accelerator(cpu=True)
    scheduler = transformers.get_scheduler("linear", optimizer, len(loader) // 10, len(loader))
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    start, adapted = time.perf_counter(), None
    if trial.adaptive:
        loader = adapted = noisebatch.adapt(model, optimizer, loader, scheduler=scheduler)
    for inputs, labels in loader:
        accelerator.backward(cross_entropy(model(inputs).logits.flatten(0, 1), labels.flatten()))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    model.register_forward_hook(lambda *call: call[-1].logits)
    return _result(model, held_out, start, adapted, by_loss=True)


def trainer(trial, name="sentence-transformers/all-MiniLM-L6-v2"):
    """A pretrained encoder is tuned to tell a line of code's package, with Trainer's defaults."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    train, *held_out = (
        [{**tokenizer(text, truncation=True, max_length=24), "label": y} for text, y in part]
        for part in data.code_lines(1600)
    )
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(name, num_labels=len(data.PACKAGES))
    adapted = noisebatch.hf.AdaptiveBatch() if trial.adaptive else None
    with tempfile.TemporaryDirectory() as folder:
        batches = {"per_device_train_batch_size": trial.batch, "per_device_eval_batch_size": 100}
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        settings = {"learning_rate": trial.rate, "num_train_epochs": 1, "seed": trial.seed}
        arguments = transformers.TrainingArguments(folder, **batches, **quiet, **settings)
        trainer = transformers.Trainer(
            model, arguments, train_dataset=train, processing_class=tokenizer
        )
        trainer.remove_callback(transformers.PrinterCallback)
        if trial.adaptive:
            trainer.add_callback(adapted)
        start = time.perf_counter()
        trainer.train()
        seconds, found = time.perf_counter() - start, map(trainer.predict, held_out)
        scores = [100 * (each.predictions.argmax(1) == each.label_ids).mean() for each in found]
    return Result(*map(float, scores), seconds, adapted and adapted.batch_size)


def two_ranks(trial):
    """An MLP on CIFAR-10 under DistributedDataParallel, by AdamW, with a cosine by steps."""
    processes = torch.multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        results = processes.SimpleQueue()
        torch.multiprocessing.spawn(_rank, (trial, data.cifar10(trial.cifar10), folder, results), 2)
        return results.get()


def _rank(rank, trial, sets, folder, results, epochs=2):
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.set_num_threads(1)
    torch.manual_seed(trial.seed)
    train, *held_out = sets
    model = nn.parallel.DistributedDataParallel(_mlp(3072, 256, 256, 10))
    sampler = DistributedSampler(train, seed=trial.seed)
    loader = DataLoader(train, trial.batch // 2, sampler=sampler)
    optimizer = torch.optim.AdamW(model.parameters(), trial.rate)
    scheduler, start = CosineAnnealingLR(optimizer, epochs * len(loader)), time.perf_counter()
    if trial.adaptive:
        loader = noisebatch.adapt(model, optimizer, loader, scheduler=scheduler)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            cross_entropy(model(images), labels).backward()
            optimizer.step()
            scheduler.step()
    if rank == 0:
        results.put(_result(model.module, held_out, start, loader if trial.adaptive else None))
    distributed.destroy_process_group()


class Job(NamedTuple):
    """`rate` is where its search starts. A fixed larger batch gets `power` of its growth."""

    train: Any
    batch: int
    rate: float
    power: float
    by_loss: bool = False


JOBS = {
    "plain loop": Job(plain_loop, 32, 0.03, 1),
    "Lightning": Job(lightning, 32, 4e-3, 0.5),
    "Fabric": Job(fabric, 32, 0.02, 0.5),
    "Accelerate": Job(accelerate, 32, 4e-3, 0.5, by_loss=True),
    "Trainer": Job(trainer, 8, 1e-4, 0.5),
    "two ranks": Job(two_ranks, 32, 5e-4, 0.5),
}
