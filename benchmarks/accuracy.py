"""The noise scale that is read, over that from the spread of independent batches.

    python benchmarks/accuracy.py

Each cell is a job of 600 steps at batch 64. Its weights are either held after 100 steps of Adam,
or trained from the start.
"""

import logging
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


def cell(job, optimizer, passes):
    torch.manual_seed(1)
    model = job.make()
    warm_up = OPTIMIZERS["Adam"](model.parameters())
    for _ in range(100 * (optimizer == "held")):
        inputs, targets = job.draw(64)
        warm_up.zero_grad()
        job.loss(model(inputs), targets).backward()
        warm_up.step()
    read, true = noise_scales(job, model, OPTIMIZERS[optimizer](model.parameters()), passes, STEPS)
    return f"{read / true:.2f} ({true:.0f})"


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    titles = [name + f", {passes} passes" * (passes > 1) for name, passes in COLUMNS]
    print("| Job | " + " | ".join(titles) + " |\n" + "|---" * (1 + len(titles)) + "|")
    for name, job in JOBS.items():
        print(f"| {name} | " + " | ".join(cell(job, *each) for each in COLUMNS) + " |", flush=True)
