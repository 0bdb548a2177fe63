"""The statistics against a plain loop, and the update against an ordinary step."""

import copy
import itertools

import pytest
import torch
from support import oracle
from torch import nn

from noisebatch.data.batch import Batch
from noisebatch.data.spec import DataSpec
from noisebatch.models.cnn import CNN
from noisebatch.models.mlp import MLP
from noisebatch.noise.meter import NoiseMeter
from noisebatch.tensors.terms import PLAIN, Term
from noisebatch.training.chunks import ChunkPlan
from noisebatch.training.objective import Objective, Watchers

SPEC = DataSpec("image", [3, 9, 9], 5)
MODELS = {"cnn": lambda: CNN(SPEC, (8, 16, 16), 32), "mlp": lambda: MLP(SPEC, (64, 32))}


def measure(model, loss_fn, x, y, micro_batch, terms=PLAIN, population=None, **chunks):
    objective, meter = (
        Objective(model, loss_fn, chunks=ChunkPlan(**chunks)),
        NoiseMeter(micro_batch),
    )
    loss = objective.backward(Batch(x, y, torch.arange(len(y))), terms, Watchers(meter))
    return meter.read(population=population), loss


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("count", [64, 45])
@pytest.mark.parametrize("settings", [{}, {"size": 24}, {"by_micro_batch": True}])
def test_reading_and_update_match_a_plain_loop(name, count, settings):
    model, x, y = MODELS[name](), torch.randn(count, 3, 9, 9), torch.randint(5, (count,))
    plain = copy.deepcopy(model)
    reading, loss = measure(model, nn.CrossEntropyLoss(), x, y, 8, **settings)
    expected = oracle.loop(plain, nn.CrossEntropyLoss(), x, y, 8)
    oracle.assert_matches(reading, expected)
    oracle.assert_gradient(model, expected.mean)
    plain_loss = nn.functional.cross_entropy(plain(x), y)
    oracle.assert_gradient(model, oracle.flat_gradient(plain, plain_loss), 1e-5)
    assert loss.item() == pytest.approx(plain_loss.item(), rel=1e-6)


@pytest.mark.parametrize("settings", [{}, {"size": 8}, {"by_micro_batch": True}])
def test_chunks_keep_the_weights_of_the_loss(settings):
    weights = torch.tensor([1.0, 5.0, 0.2, 2.0, 1.0])
    model, x, y = MODELS["mlp"](), torch.randn(30, 3, 9, 9), torch.randint(5, (30,))
    y[8:17] = -100  # a whole chunk with nothing to learn from
    loss_fn, plain = nn.CrossEntropyLoss(weights), copy.deepcopy(model)
    reading, loss = measure(model, loss_fn, x, y, 4, **settings)
    oracle.assert_matches(
        reading, oracle.loop(plain, loss_fn, x, y, 4, lambda y: weights[y[y >= 0]].sum())
    )
    oracle.assert_gradient(model, oracle.flat_gradient(plain, loss_fn(plain(x), y)))
    assert loss.item() == pytest.approx(loss_fn(plain(x), y).item(), rel=1e-6)
    batches = [Batch(x, y, torch.arange(30)).rows(slice(i, i + 8)) for i in range(0, 30, 8)]
    assert Objective(model, loss_fn).evaluate(batches) == pytest.approx(loss.item(), rel=1e-6)


@pytest.mark.parametrize(("size", "micro_batch"), [(4, 2), (3, 2), (3, 1), (2, 16)])
def test_estimates_are_unbiased_over_every_possible_batch(size, micro_batch):
    model, loss_fn = nn.Linear(3, 1).double(), nn.MSELoss()
    x, y = torch.randn(5, 3).double(), torch.randn(5, 1).double()
    each = torch.stack([oracle.flat_gradient(model, loss_fn(model(x[i]), y[i])) for i in range(5)])
    objective = Objective(model, loss_fn)
    meter, readings = NoiseMeter(micro_batch), []
    for ids in map(torch.tensor, itertools.permutations(range(5), size)):
        objective.backward(Batch(x[ids], y[ids], ids), watchers=Watchers(meter))
        readings.append(meter.read(population=5))
    variance = sum(r.example_variance for r in readings) / len(readings)
    signal = sum(r.signal for r in readings) / len(readings)
    assert variance == pytest.approx(each.var(0).sum().item(), rel=1e-10)
    assert signal == pytest.approx(each.mean(0).square().sum().item(), rel=1e-10)


def test_estimates_are_unbiased_with_replacement():
    model, loss_fn = nn.Linear(3, 1).double(), nn.MSELoss()
    x, y = torch.randn(3, 3).double(), torch.randn(3, 1).double()
    each = torch.stack([oracle.flat_gradient(model, loss_fn(model(x[i]), y[i])) for i in range(3)])
    draws = map(torch.tensor, itertools.product(range(3), repeat=4))
    readings = [measure(model, loss_fn, x[ids], y[ids], 2)[0] for ids in draws]
    variance = sum(r.example_variance for r in readings) / len(readings)
    assert variance == pytest.approx(each.var(0, correction=0).sum().item(), rel=1e-10)
    signal = sum(r.signal for r in readings) / len(readings)
    assert signal == pytest.approx(each.mean(0).square().sum().item(), rel=1e-10)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("settings", [{}, {"by_micro_batch": True}])
def test_terms_are_added_before_they_are_squared(name, settings):
    model, x, y = MODELS[name](), torch.randn(32, 3, 9, 9), torch.randint(5, (32,))
    here, there = copy.deepcopy(model).double(), copy.deepcopy(model)
    for parameter in there.parameters():
        parameter.data += 1e-3 * torch.randn_like(parameter)
    terms = (Term(), Term(-1.0, dict(zip(model.parameters(), there.parameters(), strict=True))))
    loss_fn = nn.CrossEntropyLoss()
    reading, _ = measure(model, loss_fn, x, y, 8, terms, **settings)

    def gradient(net, x, y):
        return oracle.flat_gradient(net.double(), loss_fn(net(x.double()), y))

    pieces = zip(x.split(8), y.split(8), strict=True)
    expected = oracle.statistics(
        [gradient(here, *p) - gradient(there, *p) for p in pieces], [8] * 4, 32
    )
    oracle.assert_matches(reading, expected, 1e-3)
    oracle.assert_gradient(model, expected.mean, 1e-3)


def test_shares_are_never_held_for_all_micro_batches_at_once():
    model = nn.Sequential(nn.Conv2d(64, 128, 3), nn.Flatten(), nn.Linear(128, 2048))
    x, y = torch.randn(512, 64, 3, 3), torch.randint(5, (512,))
    with torch.profiler.profile(profile_memory=True) as profile:
        reading, _ = measure(model, nn.CrossEntropyLoss(), x, y, micro_batch=1)
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert reading.micro_batches == 512
    assert largest < 512 * model[0].weight.nbytes / 8


def test_a_failed_evaluation_leaves_the_modes_as_they_were():
    model = nn.Sequential(nn.Linear(3, 1), nn.Dropout().eval())
    with pytest.raises(RuntimeError):
        Objective(model, nn.MSELoss()).evaluate([Batch(torch.ones(2, 5), None, torch.arange(2))])
    assert [module.training for module in model.modules()] == [True, True, False]
