"""One job, written for each framework. Each takes this rank's batches, and returns a `Trained`."""

import contextlib
import tempfile
from typing import Any, NamedTuple

import lightning as L
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Subset

import noisebatch
import noisebatch.hf

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(384, 6, generator=GENERATOR)
Y = (X[:, 0] + torch.randn(384, generator=GENERATOR) > 0).long()
ROWS = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)]
RATE, CLIP = 0.1, 0.2


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.layers = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(self.layers(x), labels)}


class CountingSGD(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, RATE, momentum=0.5)
        self.updates = self.reductions = 0

    def step(self, closure=None):
        loss = None if closure is None else closure()
        assert all(p.grad is not None for p in self.param_groups[0]["params"])
        self.updates += 1
        super().step()
        return loss

    def count_reductions(self, model):
        def counted(state, bucket):
            self.reductions += 1
            return allreduce_hook(state, bucket)

        for each in model.modules():
            if isinstance(each, DistributedDataParallel):
                each.register_comm_hook(None, counted)


class Trained(NamedTuple):
    weights: torch.Tensor
    noise: Any
    optimizer: CountingSGD


class Job(NamedTuple):
    """`kind` is `watch`, `adapt` or None. `options` are noisebatch's."""

    kind: str | None
    options: dict = {}  # noqa: RUF012
    accumulated: int = 1
    batch: int = 8
    batches: int | None = None

    def loader(self):
        """The batches that Accelerate would give this rank."""
        rank, ranks = _place()
        rows = torch.arange(len(ROWS)).view(-1, ranks, self.batch)[: self.batches, rank].flatten()
        return DataLoader(Subset(ROWS, rows.tolist()), self.batch)

    def one_line(self, model, optimizer, loader):
        given = {"dataset_size": len(ROWS), **self.options}
        if self.kind == "adapt":
            return (adapted := noisebatch.adapt(model, optimizer, loader, **given)), adapted
        return self.kind and noisebatch.watch(model, optimizer, **given), loader

    def callback(self, source):
        kinds = {"watch": source.NoiseMonitor, "adapt": source.AdaptiveBatch}
        return self.kind and kinds[self.kind](**self.options)


def _place():
    if distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def _parts():
    return (model := Network()), CountingSGD(model.parameters())


def _trained(model, noise, optimizer):
    return Trained(nn.utils.parameters_to_vector(model.parameters()).detach(), noise, optimizer)


def plain(job):
    model, optimizer = _parts()
    model = DistributedDataParallel(model) if distributed.is_initialized() else model
    optimizer.count_reductions(model)
    noise, loader = job.one_line(model, optimizer, job.loader())
    for index, batch in enumerate(loader, 1):
        waits = index % job.accumulated
        with getattr(model, "no_sync" if waits else "", contextlib.nullcontext)():
            (model(**batch)["loss"] / job.accumulated).backward()
        if not waits:
            nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
    return _trained(model, noise, optimizer)


def accelerate(job):
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=job.accumulated)
    network, counting = _parts()
    model, optimizer, loader = accelerator.prepare(network, counting, DataLoader(ROWS, job.batch))
    counting.count_reductions(model)
    noise, loader = job.one_line(model, optimizer, loader)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
    return _trained(model, noise, counting)


def _devices():
    ranks = _place()[1]
    return {"accelerator": "cpu", "devices": ranks, "strategy": "ddp" if ranks > 1 else "auto"}


def fabric(job):
    (fabric := L.Fabric(**_devices())).launch()
    network, counting = _parts()
    model, optimizer = fabric.setup(network, counting)
    counting.count_reductions(model)
    noise, loader = job.one_line(model, optimizer, job.loader())
    for index, batch in enumerate(loader, 1):
        with fabric.no_backward_sync(model, enabled=bool(waits := index % job.accumulated)):
            fabric.backward(model(**batch)["loss"] / job.accumulated)
        if not waits:
            fabric.clip_gradients(model, optimizer, max_norm=CLIP)
            optimizer.step()
            optimizer.zero_grad()
    return _trained(network, noise, counting)


def lightning(job, package=L):
    model, optimizer = _parts()

    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def on_train_start(self):
            optimizer.count_reductions(self.trainer.strategy.model)

        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return optimizer

    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    package.Trainer(
        max_epochs=1,
        callbacks=[noise] if (noise := job.callback(noisebatch)) else [],
        accumulate_grad_batches=job.accumulated,
        gradient_clip_val=CLIP,
        use_distributed_sampler=False,
        **_devices(),
        **dict.fromkeys(quiet, False),
    ).fit(Module(), job.loader())
    return _trained(model, noise, optimizer)


def trainer(job):
    class Counting(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            optimizer.count_reductions(trainer.model_wrapped)

    AcceleratorState._reset_state(reset_partial_state=True)
    (model, optimizer), noise = _parts(), job.callback(noisebatch.hf)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=job.batch,
            gradient_accumulation_steps=job.accumulated,
            num_train_epochs=1,
            max_grad_norm=CLIP,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            use_cpu=True,
            disable_tqdm=True,
            save_strategy="no",
        )
        callbacks = [Counting(), *[noise] * bool(noise)]
        parts = {"train_dataset": ROWS, "optimizers": (optimizer, None), "callbacks": callbacks}
        (trainer := transformers.Trainer(model, arguments, **parts)).train()
    return _trained(model, noise, optimizer)


FRAMEWORKS = [plain, accelerate, fabric, lightning, trainer]
