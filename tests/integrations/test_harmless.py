"""A monitor runs `training_step` once for each batch, and leaves what is learnt as it was."""

import copy
import io

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from support import oracle
from support.lightning_job import Classifier, Readings, X, Y, fit, loader
from timm.data import Mixup
from torch import nn
from torch.nn.functional import cross_entropy

from noisebatch import NoiseMonitor


class Job(Classifier):
    """Subclasses give `loss`. The scale is a parameter outside any layer."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(6))

    def forward(self, x):
        return self.net(x * self.scale)

    def training_step(self, batch, batch_idx):
        self.calls += 1
        return self.loss(batch)

    def loss(self, batch):
        return cross_entropy(self(batch[1]), batch[2])


class Pops(Job):
    def loss(self, batch):
        labels = batch.pop()
        return cross_entropy(self(batch.pop().mul_(4)), labels)


class Mixes(Job):
    def loss(self, batch):
        inputs, labels = Mixup(0.8, num_classes=3)(*batch[1:])
        return cross_entropy(self(inputs), labels)


class OwnGeneratorAndSchedule(Job):
    def on_train_start(self):
        self.generator = torch.Generator().manual_seed(0)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.trainer.optimizers[0], 0.9)

    def loss(self, batch):
        if self.calls > 1:
            self.schedule.step()
        noise = torch.randn(batch[1].shape, generator=self.generator)
        return cross_entropy(self(batch[1] + noise), batch[2])


class Renormalizes(Job):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 6, max_norm=1.0)
        self.net[0] = nn.utils.parametrizations.spectral_norm(self.net[0])

    def loss(self, batch):
        rows = self.table(batch[2]) + self.table(batch[0] % 3)
        return cross_entropy(self(batch[1] + rows), batch[2])


class Hooked(Job):
    def on_train_start(self):
        self.net[0].weight.register_hook(torch.triu)
        self.scale.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad.relu()))
        add_hook_to_module(self.net[2], AlignDevicesHook("cpu"))


class Copies(Job):
    def on_train_batch_start(self, *_):
        self.teachers = [copy.deepcopy(self.net).requires_grad_(False)]
        torch.save(self.teachers, io.BytesIO())

    def loss(self, batch):
        gaps = self(batch[1]) - self.teachers[0](batch[1]) / 2
        return super().loss(batch) + gaps.square().mean()


class Keywords(Job):
    def training_step(self, batch, **options):
        return super().training_step(batch, 0)


class Skips(Job):
    def loss(self, batch):
        return super().loss(batch) if self.calls % 2 else None


class Unfreezes(Job):
    def on_train_batch_start(self, batch, batch_idx):
        self.net[0].requires_grad_(batch_idx > 3)


class UsesFunc(Job):
    def loss(self, batch):
        slopes = torch.func.vmap(torch.func.grad(lambda x: self(x).sum()))(batch[1])
        return super().loss(batch) + slopes.square().mean()


@pytest.mark.parametrize("accumulated", [1, 2])
@pytest.mark.parametrize("kind", Job.__subclasses__())
def test_job(kind, accumulated):
    options = {"accumulate_grad_batches": accumulated}
    fit(plain := kind(), loader(10, 80), **options)
    fit(watched := kind(), loader(10, 80), monitor := NoiseMonitor(2, every=1), **options)
    torch.testing.assert_close(watched.state_dict(), plain.state_dict())
    assert watched.calls == plain.calls == 8
    assert monitor.reading.is_finite


def test_the_loop_engine_calls_a_step_that_pops_or_takes_keywords():
    for kind in (Pops, Keywords):
        fit(kind(), loader(10, 10), auto := NoiseMonitor(2))
        fit(kind(), loader(10, 10), loop := NoiseMonitor(2, engine="loop"))
        oracle.assert_matches(loop.reading, auto.reading)


@pytest.mark.parametrize("accumulated", [1, 4])
def test_a_reading_has_the_steps_loss(accumulated):
    module, monitor = Classifier(), NoiseMonitor(4)
    expected = cross_entropy(module.net(X[:32]), Y[:32]).item()
    fit(module, loader(32 // accumulated, 32), monitor, accumulate_grad_batches=accumulated)
    assert monitor.reading.loss == pytest.approx(expected)


def test_an_optimizer_inside_the_backward_pass_is_read_before_it_clears_the_gradient():
    module, monitor = Classifier(), NoiseMonitor(8)
    expected = oracle.loop(module.net, cross_entropy, X[:32], Y[:32], 8)
    for parameter in module.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    fit(module, loader(32, 32), monitor)
    assert monitor.reading.snr == pytest.approx(expected.snr, rel=1e-4)


@pytest.mark.parametrize(("accumulated", "compiled_runs"), [(1, 8), (2, 16)])
def test_a_compiled_model_compiles_once_and_with_several_passes_stays_compiled(
    accumulated, compiled_runs
):
    graphs, runs = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: runs.append(graph) or graph(*inputs)

    torch.compiler.reset()
    module, monitor = Classifier(), NoiseMonitor(4, every=2)
    expected = oracle.loop(module.net, cross_entropy, X[:32], Y[:32], 16 if accumulated > 1 else 4)
    module.net = torch.compile(module.net, backend=backend)
    data = loader(32 // accumulated, 512 // accumulated)
    fit(module, data, monitor, seen := Readings(monitor), accumulate_grad_batches=accumulated)
    assert (len(graphs), len(runs)) == (1, compiled_runs)
    assert seen.all[0].example_variance == pytest.approx(expected.example_variance, rel=1e-4)
