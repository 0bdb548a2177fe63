"""Real data for the jobs, each as training, validation and test sets."""

import gzip
import sysconfig
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset
from torchvision.io import decode_image

HELD_OUT = 5000
PACKAGES = "asyncio email idlelib importlib logging multiprocessing unittest xml".split()  # noqa: SIM905


def _splits(train, test):
    order = torch.randperm(len(train[0]), generator=torch.Generator().manual_seed(0))
    parts = [[each[rows] for each in train] for rows in (order[HELD_OUT:], order[:HELD_OUT])]
    return [TensorDataset(*part) for part in (*parts, test)]


@cache
def fashion(folder):
    def read(name, offset):
        return torch.tensor(np.frombuffer(gzip.open(Path(folder, name)).read(), "u1", -1, offset))

    def part(name):
        images = read(f"{name}-images-idx3-ubyte.gz", 16).view(-1, 784) / 255 - 0.3
        return images, read(f"{name}-labels-idx1-ubyte.gz", 8).long()

    return _splits(part("train"), part("t10k"))


@cache
def cifar10(folder):
    def part(name):
        kinds = enumerate(sorted(Path(folder, name).iterdir()))
        pairs = [(decode_image(f), label) for label, kind in kinds for f in sorted(kind.iterdir())]
        images, labels = zip(*pairs, strict=True)
        return torch.stack(images) / 127.5 - 1, torch.tensor(labels)

    return _splits(part("train"), part("test"))


def _sources(pattern):
    files = sorted(Path(sysconfig.get_path("stdlib")).glob(pattern))
    return "".join(file.read_text("utf-8") for file in files)


@cache
def characters(context, count):
    """Pieces of Python's standard library, and the characters that follow."""
    codes = torch.tensor(list(_sources("*.py").encode("ascii", "ignore")))
    rows = codes.unfold(0, context + 1, context)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    parts = rows[: count + 2000].split([count, 1000, 1000])
    return [TensorDataset(part[:, :-1], part[:, 1:]) for part in parts]


@cache
def code_lines(count):
    """Lines of the standard library, labelled with their package."""
    rows = {
        text: label
        for label, package in enumerate(PACKAGES)
        for line in _sources(f"{package}/*.py").splitlines()
        if len(text := line.strip()) > 30
    }
    rows = list(rows.items())
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    parts = order[: count + 4000].split([count, 1000, 3000])
    return [[rows[index] for index in part] for part in parts]
