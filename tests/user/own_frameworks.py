"""One job in every framework, on one rank of two. It saves what each trained and read."""

import os
import sys
from pathlib import Path

import torch
from torch import distributed

sys.path.append(str(Path(__file__).parents[1]))
from support.frameworks import FRAMEWORKS, Job, lightning

from noisebatch.control import FixedController

rank, found = int(os.environ["RANK"]), {}
distributed.init_process_group("gloo", f"file://{Path.cwd()}/meeting", world_size=2, rank=rank)
pinned = {"controller": FixedController(batch_size=128, micro_batch=4), "every": 1}
jobs = {
    "alone": Job(None, {}, 2),
    "watched": Job("watch", {"micro_batch": 4, "every": 1}, 2),
    "adapted": Job("adapt", pinned, 2),
    "joined": Job("adapt", pinned),
}
runs = {(f.__name__, name): (f, job) for f in FRAMEWORKS for name, job in jobs.items()}
uneven = Job("adapt", {"C": 40, "micro_batch": 4}, batch=(8, 12)[rank], batches=16)
for key, (framework, job) in (runs | {("lightning", "uneven"): (lightning, uneven)}).items():
    weights, noise, optimizer = framework(job)
    reading = noise and (noise.reading.batch_size, noise.reading.grad_norm, noise.reading.snr)
    found[key] = weights, reading, optimizer.updates, optimizer.reductions
torch.save(found, f"{rank}.pt")
distributed.barrier()
os._exit(0)
