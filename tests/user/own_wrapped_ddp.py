"""A user's own loop on one rank of two, under each way to wrap DDP. It saves what it read."""

import json
import sys
from pathlib import Path

import own
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from noisebatch import measure_noise

rank, seen = int(sys.argv[1]), {}
distributed.init_process_group("gloo", f"file://{Path.cwd()}/meeting", world_size=2, rank=rank)
x, y = (tensor[32 * rank : 32 * (rank + 1)] for tensor in own.blobs(64).tensors)
for name, wrap in {
    "bare": lambda model: model,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "inside": lambda model: nn.Sequential(nn.Identity(), model),
}.items():
    torch.manual_seed(0)
    model = wrap(DistributedDataParallel(own.Scaled(3)))
    for _ in range(2):
        model.zero_grad()
        reading = measure_noise(model, nn.functional.cross_entropy, x, y, 8)
    seen[name] = [reading.batch_size, reading.grad_variance, reading.noise_scale]
try:
    measure_noise(nn.Sequential(model, nn.Linear(3, 3)), nn.functional.cross_entropy, x, y)
except ValueError as error:
    seen["partly"] = str(error)
Path(f"{rank}.json").write_text(json.dumps(seen))
distributed.destroy_process_group()
