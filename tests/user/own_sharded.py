"""One of two ranks that train under FSDP2 and under DDP with a static graph."""

import json
import sys
from pathlib import Path

import own
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import noisebatch


class Module(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def figures(reading):
    return [reading.batch_size, reading.loss, reading.grad_norm, reading.example_variance]


def plain_loop(model, rows):
    optimizer, found = torch.optim.SGD(model.parameters(), 0.1), []
    for x, y in DataLoader(own.blobs(96), 32):
        optimizer.zero_grad()
        found += figures(noisebatch.measure_noise(model, nn.CrossEntropyLoss(), x[rows], y[rows]))
        optimizer.step()
    return found


def network():
    torch.manual_seed(0)
    return nn.Sequential(own.Scaled(7), nn.Tanh(), nn.Linear(7, 3))


def lightning(engine, rank=None):
    batches = list(DataLoader(own.blobs(96), 32 if rank is None else 16))
    module, monitor = Module(), noisebatch.NoiseMonitor(4, engine=engine)
    options = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    if rank is not None:
        options |= {"strategy": DDPStrategy(static_graph=True), "devices": 2}
    options |= {"accelerator": "cpu", "max_epochs": 1, "use_distributed_sampler": False}
    trainer = Trainer(callbacks=[monitor], **options)
    trainer.fit(module, DataLoader(batches if rank is None else batches[rank::2], None))
    return figures(monitor.reading) + nn.utils.parameters_to_vector(module.parameters()).tolist()


if __name__ == "__main__":
    rank = int(sys.argv[1])
    alone = {"sharded": plain_loop(network(), slice(None)), "auto": lightning("auto")}
    distributed.init_process_group("gloo", f"file://{Path.cwd()}/meeting", world_size=2, rank=rank)
    model, mesh = network(), distributed.init_device_mesh("cpu", (2,))
    for part in (model[2], model):
        fully_shard(part, mesh=mesh)
    together = {"sharded": plain_loop(model, slice(16 * rank, 16 * rank + 16))}
    together |= {engine: lightning(engine, rank) for engine in ("auto", "loop")}
    Path(f"{rank}.json").write_text(json.dumps([alone, together]))
