"""The time of a whole Lightning job with `NoiseMonitor()`, as a multiple of that without.

    python benchmarks/monitored_jobs.py [--device=cuda] [--rounds=N] [JOB ...]

Each figure is the median of pairs of jobs, run in turns. Compiling is done beforehand.
"""

import logging
import statistics
import time
import warnings

import torch
from harness.options import options
from lightning.pytorch import LightningModule, Trainer
from overhead import OWN, STOCK
from torch.utils.data import DataLoader

from noisebatch import NoiseMonitor
from noisebatch.training.host import keep_freed_memory

# The model, its batch, the batches in the job, and those in a step.
JOBS = {
    "resnet": (OWN["own_resnet"], 64, 400, 1),
    "mlp": (OWN["own_mlp"], 64, 1000, 1),
    "squeezenet": (STOCK["squeezenet"], 32, 300, 1),
    "bert": (STOCK["bert"], 32, 150, 1),
    "compiled transformer": (OWN["own_transformer"], 32, 400, 1),
    "compiled transformer, accumulated": (OWN["own_transformer"], 32, 400, 2),
}


class Module(LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-5)


def fit(model, batches, accumulated, callbacks, device):
    """Returns its seconds. They include the move back to the CPU, which waits for the device."""
    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    settings = dict.fromkeys(quiet, False) | {"accumulate_grad_batches": accumulated}
    start = time.perf_counter()
    trainer = Trainer(accelerator=device, devices=1, max_epochs=1, callbacks=callbacks, **settings)
    trainer.fit(Module(model), DataLoader(batches, None))
    return time.perf_counter() - start


def row(name, rounds, device):
    make, size, count, accumulated = JOBS[name]
    model, draw = make()
    model = torch.compile(model) if name.startswith("compiled") else model
    batches, pairs = [draw(size) for _ in range(count)], []
    fit(model, batches[:4], accumulated, [], device)
    for turn in range(rounds):
        sides = [[], [monitor := NoiseMonitor()]]
        order = -1 if turn % 2 else 1
        pairs.append([fit(model, batches, accumulated, s, device) for s in sides[::order]][::order])
    plain, ratio = (statistics.median(c) for c in zip(*((a, b / a) for a, b in pairs), strict=True))
    steps, readings = count // accumulated, monitor.decider.history.readings
    print(f"| {name} | {steps} | {plain:.0f} | {readings} | {ratio:.2f} |", flush=True)


def main(asked):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    keep_freed_memory()
    print("| Job | Steps | Plain, s | Readings | Monitored |\n" + "|---" * 5 + "|")
    for name in asked.names or JOBS:
        row(name, asked.rounds, asked.device)


if __name__ == "__main__":
    main(options(__doc__, rounds=3))
