"""A user's own data sets, models and losses, as the tests name them by `_target_`."""

import os
import random
import signal

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import Dataset, IterableDataset, TensorDataset


class Plane(Dataset):
    """Noisy points of a plane, as float64 NumPy values with a scalar target."""

    def __init__(self, size=400, jitter=0.0):
        generator = torch.Generator().manual_seed(size)
        self.x = torch.randn(size, 4, generator=generator).double().numpy()
        self.y = self.x @ [1, -2, 0.5, 0] + 0.1 * torch.randn(size, generator=generator).numpy()
        self.jitter = jitter

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index] + self.jitter * (random.random() + torch.rand(()).item()), self.y[
            index
        ]


def blobs(size=300):
    labels = torch.arange(size) % 3
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(size, 4, generator=generator) + 2 * labels[:, None], labels)


class Numbers(Dataset):
    """Each input is its own index."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([float(index)]), index % 2


class NumberStream(IterableDataset):
    def __init__(self, size, shuffle=None):
        self.numbers, self.shuffle = Numbers(size), shuffle

    def __iter__(self):
        order = list(range(len(self.numbers)))
        if self.shuffle:
            {"global": random, "own": random.SystemRandom()}[self.shuffle].shuffle(order)
        return (self.numbers[index] for index in order)


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            x = torch.randn(4)
            yield x, int(x[0] > 0)


class Net(nn.Sequential):
    def __init__(self, outputs=1, batch_norm=False, dropout=0.0):
        norm = nn.BatchNorm1d(16) if batch_norm else nn.Identity()
        super().__init__(
            nn.Linear(4, 16), norm, nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, outputs)
        )


class Scaled(Net):
    """Has a parameter outside any layer."""

    def __init__(self, outputs=1):
        super().__init__(outputs)
        self.scale = nn.Parameter(torch.ones(outputs))

    def forward(self, x):
        return super().forward(x) * self.scale


class Shift(torch.autograd.Function):
    @staticmethod
    def forward(_, x, offset):
        return x + offset

    @staticmethod
    def backward(_, gradient):
        return gradient, gradient.sum(0)


class Opaque(Scaled):
    """Has a parameter that no rule covers."""

    def forward(self, x):
        return Shift.apply(Net.forward(self, x), self.scale)


class SignallingLoss(nn.Module):
    """Sends this process the signal in $SEND ("NAME:CALL") in the middle of a step."""

    def __init__(self, classify=False):
        super().__init__()
        self.loss = nn.CrossEntropyLoss() if classify else nn.MSELoss()
        self.calls = iter(range(10**9))

    def forward(self, outputs, targets):
        name, _, call = os.environ.get("SEND", ":-1").partition(":")
        if self.training and next(self.calls) == int(call):
            os.kill(os.getpid(), signal.Signals[name])
        return self.loss(outputs, targets)


def root_mean_square(outputs, targets):
    """Not a mean over examples, so chunks would change its gradient."""
    return (outputs - targets).square().mean().sqrt()


def signs(form="index"):
    """Two classes, by the sign of the first input."""
    x = torch.randn(400, 4, generator=torch.Generator().manual_seed(0))
    labels = (x[:, 0] > 0).long()
    return TensorDataset(x, labels if form == "index" else 0.1 + 0.8 * torch.eye(2)[labels])


class Probability(Net):
    def forward(self, x):
        return super().forward(x).sigmoid()


def labelled(labels=(-1, 1), size=400, hole=None, stream=False):
    """Classes by the first input. Example `hole` has a NaN."""
    x = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
    y = torch.tensor(labels)[(x[:, 0].erf() / 2 + 0.5).mul(len(labels) - 1e-3).long()]
    if hole is not None:
        x[hole, 1] = torch.nan
    return Stream(list(zip(x, y, strict=True))) if stream else TensorDataset(x, y)


class Stream(IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return iter(self.examples)


class Pretrained(nn.Module):
    """Arrives in evaluation mode, and counts the batches that each part sees in training mode."""

    def __init__(self, fixed=False):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)).requires_grad_(not fixed)
        self.head = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 2))
        self.eval()

    def forward(self, x):
        return self.head(self.body(x))


def prices(size=400):
    """Real targets that are far from 0 and 1."""
    x = torch.randn(size, 4, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, 300_000 + 50_000 * x[:, 0])


def from_file(file, name="first", task="none"):
    """Reads a relative path, and takes arguments that are named as settings are."""
    x, y = torch.load(file)[name, task]
    return list(zip(x, y, strict=True))


def sentences(size=200, form="pair", copied=False):
    """Tokens of any length. The class is that of the first one."""
    generator, examples = torch.Generator().manual_seed(0), []
    for index in range(size):
        ids = torch.randint(1, 9, (1 + index % 7,), generator=generator)
        ids[:] = ids[0] if index % 2 else ids
        label = ids if copied else int(ids[0] > 4)
        examples.append((ids, label) if form == "pair" else {"ids": ids, "labels": label})
    return examples


def pad(examples, value=0):
    def padded(rows):
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)

    if not isinstance(examples[0], dict):
        return padded([ids for ids, _ in examples]), torch.tensor([y for _, y in examples])
    ids, labels = padded([each["ids"] for each in examples]), [each["labels"] for each in examples]
    labels = torch.tensor(labels) if isinstance(labels[0], int) else padded(labels)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


class FirstToken(nn.Module):
    """Called as the models of transformers are, and answers as they do."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 2)

    def forward(self, input_ids, attention_mask=None):
        return {"logits": self.table(input_ids[:, 0])}


def records():
    x, y = signs().tensors
    return [{"x": x[i], "sign": int(y[i]), "note": f"row {i}"} for i in range(len(y))]


class Branching(Net):
    """One layer is never used, one only by some examples, and one may be checkpointed."""

    def __init__(self, reentrant=False):
        super().__init__()
        self.reentrant = reentrant
        self.spare, self.rare, self.table = nn.Linear(1, 1), nn.Linear(1, 1), nn.Embedding(2, 1)
        self.table.sparse = reentrant

    def forward(self, x):
        hidden, rare = self[2](self[0](x)), x[:, 0] > 2.3
        nests = self.reentrant and self.training
        y = checkpoint(self[4], hidden, use_reentrant=True) if nests else self[4](hidden)
        y = y + self.table(rare.long())
        return torch.where(rare[:, None], self.rare(y), y) if rare.any() else y


def in_hundreds():
    """Neither the features nor the targets are scaled."""
    x = torch.randn(600, 4, generator=torch.Generator().manual_seed(0))
    return TensorDataset(200 + 80 * x, 300 + 100 * x[:, :1] - 50 * x[:, 1:2])


def plain_mlp():
    return nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))


def trained_net():
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 1))
    model[2].weight.data += torch.outer(torch.randn(16), torch.randn(16)) / 4
    return model


class BrittleLoss(SignallingLoss):
    """Is NaN in one call."""

    def __init__(self, at):
        super().__init__()
        self.at, self.count = at, nn.Buffer(torch.zeros((), dtype=torch.int64))

    def forward(self, outputs, targets):
        self.count += torch.is_grad_enabled()
        is_due = self.count == self.at and torch.is_grad_enabled() and not os.environ.get("FAILED")
        if is_due:
            os.environ["FAILED"] = "yes"
        return super().forward(outputs, targets) * (torch.nan if is_due else 1)


class QuietStart(nn.MSELoss):
    """Is small, and in its first call nearly zero, as a trained model's may be."""

    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, outputs, targets):
        self.calls += torch.is_grad_enabled()
        return super().forward(outputs, targets) * (1e-6 if self.calls == 1 else 0.1)
