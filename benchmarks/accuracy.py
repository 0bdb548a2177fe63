"""The noise scale that is read, over that from the spread of independent batches.

    python benchmarks/accuracy.py [JOB ...]

Each cell is the geometric mean over three jobs of 600 steps at batch 64. Their weights are either
held after 100 steps of Adam, or trained from the start.
"""

import logging
import statistics
import sys
from functools import partial

import torch
from harness.losses import JOBS, noise_scales

STEPS = 600
OPTIMIZERS = {
    "held": partial(torch.optim.SGD, lr=0),
    "SGD": partial(torch.optim.SGD, lr=0.15),
    "momentum": partial(torch.optim.SGD, lr=0.03, momentum=0.9),
    "Adam": partial(torch.optim.Adam, lr=2e-3),
}
COLUMNS = [(name, 1) for name in OPTIMIZERS] + [("momentum", 2)]


def both_scales(job, optimizer, passes, seed):
    torch.manual_seed(seed)
    model = job.make()
    warm_up = OPTIMIZERS["Adam"](model.parameters())
    for _ in range(100 * (optimizer == "held")):
        inputs, targets = job.draw(64)
        warm_up.zero_grad()
        job.loss(model(inputs), targets).backward()
        warm_up.step()
    return noise_scales(job, model, OPTIMIZERS[optimizer](model.parameters()), passes, STEPS)


def cell(*settings):
    runs = [both_scales(*settings, seed) for seed in (1, 2, 3)]
    read, true = map(statistics.geometric_mean, zip(*runs, strict=True))
    return f"{read / true:.2f} ({true:.0f})"


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    titles = [name + f", {passes} passes" * (passes > 1) for name, passes in COLUMNS]
    print("| Job | " + " | ".join(titles) + " |\n" + "|---" * (1 + len(titles)) + "|")
    for name in sys.argv[1:] or JOBS:
        print(
            f"| {name} | " + " | ".join(cell(JOBS[name], *each) for each in COLUMNS) + " |",
            flush=True,
        )
