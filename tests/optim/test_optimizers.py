"""The optimizers in a plain loop: against NumPy, and as `torch.optim.Optimizer`s."""

import copy
import io
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from support import plain_methods as plain
from support.driver import Driver
from support.plain_methods import Problem
from torch import nn

from noisebatch.errors import InputError
from noisebatch.optim import FISTA, GD, SAGA, SAM, SGD, SVRG, Katyusha
from noisebatch.optim.adamw import AdamW

START = np.linspace(-1, 1, 5)
ROUNDS = np.random.default_rng(0).integers(24, size=(4, 7, 3))
BATCHES = ROUNDS.reshape(-1, 3)


@pytest.fixture(params=[{}, {"l2": 0.01}, {"l1": 0.05}, {"l2": 0.1, "l1": 0.02, "logistic": True}])
def problem(request):
    return Problem.random(**request.param)


def assert_same_steps(ours, theirs):
    np.testing.assert_allclose(ours, list(theirs), rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    ("kind", "method", "options"),
    [
        (SGD, plain.sgd, {}),
        (SGD, plain.sgd, {"momentum": 0.8, "weight_decay": 0.1}),
        (SAM, plain.sgd, {"rho": 0.1, "momentum": 0.5}),
        (FISTA, plain.fista, {}),
        (FISTA, plain.fista, {"max_momentum": 0.6}),
        (GD, plain.sgd, {}),
    ],
)
def test_batch_methods_match_numpy(problem, kind, method, options):
    batches = [slice(None)] * 20 if kind.whole_batch else BATCHES
    driver = Driver(problem, START, kind, lr=0.2, **options)
    assert_same_steps([*map(driver.step, batches)], method(problem, START, batches, 0.2, **options))


@pytest.mark.parametrize("alpha", [1, 0.4, 0])
def test_svrg_matches_numpy(problem, alpha):
    driver = Driver(problem, START, SVRG, lr=0.2, alpha=alpha)
    steps = np.concatenate([driver.round(batches) for batches in ROUNDS])
    assert_same_steps(steps, plain.svrg(problem, START, ROUNDS, 0.2, alpha))


def test_svrg_restarts_from_a_uniformly_chosen_iterate():
    problem, chosen = Problem.random(), Counter()
    driver, iterates = Driver(problem, START, SVRG, lr=1e-3, iterate="random"), [START]
    for _ in range(400):
        driver.optimizer.snapshot(driver.closure())
        start = driver.x
        chosen[next(i for i, x in enumerate(iterates) if (x == start).all())] += 1
        steps = [driver.step(rows) for rows in BATCHES[:4]]
        assert_same_steps(steps, plain.svrg(problem, start, [BATCHES[:4]], 1e-3))
        iterates = [start, *steps]
    assert sorted(chosen) == [0, 1, 2, 3]
    assert min(chosen.values()) > 70


@pytest.mark.parametrize("block_size", [1, 5])
def test_saga_matches_numpy(problem, block_size):
    driver = Driver(problem, START, SAGA, lr=0.2, examples=24, block_size=block_size)
    blocks = [ids.numpy() for ids in driver.optimizer.blocks]
    assert sorted(np.concatenate(blocks)) == list(range(24))
    order = np.random.default_rng(0).integers(len(blocks), size=(60, 1))
    steps = [driver.block(number) for number in order[:, 0]]
    assert_same_steps(steps, plain.saga(problem, START, blocks, order, 0.2))


def test_katyusha_matches_numpy(problem):
    driver = Driver(problem, START, Katyusha, lr=1 / 6, round_steps=7)
    steps = np.concatenate([[*driver.round(batches), driver.output] for batches in ROUNDS])
    assert_same_steps(steps, plain.katyusha(problem, START, ROUNDS, L=2))


def test_momentum_does_not_move_the_penalised_optimum(problem):
    driver = Driver(problem, START, GD, lr=0.5, momentum=0.6)
    *_, last = (driver.step() for _ in range(400))
    np.testing.assert_allclose(last, problem.optimum(), atol=1e-9)


def test_sgd_without_a_penalty_is_torchs():
    model, x = nn.Linear(4, 2).double(), torch.randn(8, 4).double()
    twin, options = copy.deepcopy(model), {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}
    for net, kind in ((model, SGD), (twin, torch.optim.SGD)):
        optimizer = kind(net.parameters(), **options)
        for _ in range(5):
            optimizer.zero_grad()
            net(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


KINDS = {
    "sgd": partial(SGD, momentum=0.9),
    "sam": partial(SAM, momentum=0.9),
    "svrg": partial(SVRG, momentum=0.5, iterate="random", alpha=0.7),
    "saga": partial(SAGA, examples=32, block_size=8),
    "katyusha": partial(Katyusha, round_steps=4),
    "fista": FISTA,
}


class Loop:
    """A network with BatchNorm, dropout, two groups, a frozen and an unused parameter."""

    def __init__(self, name, device="cpu"):
        torch.manual_seed(0)
        self.x, self.y = torch.randn(32, 4).to(device), torch.randn(32, 1).to(device)
        self.model = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1)
        ).to(device)
        self.model[0].bias.requires_grad_(False)
        self.model.unused = nn.Parameter(torch.ones(2, device=device))
        groups = [
            {"params": [self.model.unused, *self.model[:3].parameters()][::-1][:-1], "l2": 0.01},
            {"params": self.model[3].parameters(), "lr": 0.01},
            {"params": [self.model.unused]},
        ]
        self.optimizer = KINDS[name](groups, lr=0.02)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.95)
        self.parts = (self.model, self.optimizer, self.scheduler)

    def backward(self, rows=slice(None)):
        self.optimizer.zero_grad()
        loss = nn.functional.mse_loss(self.model(self.x[rows]), self.y[rows])
        loss.backward()
        return loss

    def run(self, steps):
        for step in steps:
            torch.manual_seed(step)
            if step % 4 == 0 and hasattr(self.optimizer, "snapshot"):
                self.optimizer.snapshot(self.backward)
            blocks = getattr(self.optimizer, "blocks", torch.arange(32).split(8))
            block = {"block": step % 4} if hasattr(self.optimizer, "blocks") else {}
            assert self.optimizer.step(partial(self.backward, blocks[step % 4]), **block) > 0
            self.scheduler.step()
        return self


@pytest.mark.parametrize("name", KINDS)
def test_state_dict_continues_exactly(name, device):
    file = io.BytesIO()
    torch.save([part.state_dict() for part in Loop(name, device).run(range(6)).parts], file)
    resumed, whole = Loop(name, device), Loop(name, device).run(range(14))
    states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for part, state in zip(resumed.parts, states, strict=True):
        part.load_state_dict(state)
    resumed.run(range(6, 14))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert whole.optimizer.param_groups[1]["lr"] == pytest.approx(0.01 * 0.95**14)


@pytest.mark.parametrize("name", KINDS)
def test_running_statistics_move_once_a_step_and_idle_parameters_not_at_all(name):
    before, after = Loop(name).model, Loop(name).run(range(9)).model
    assert after[1].num_batches_tracked == 9
    torch.testing.assert_close([after[0].bias, after.unused], [before[0].bias, before.unused])
    assert not torch.equal(after[0].weight, before[0].weight)


def test_both_svrg_gradients_see_one_dropout_mask():
    loop = Loop("sgd")
    loop.optimizer = SVRG(loop.model.parameters(), lr=0)
    loop.optimizer.snapshot(loop.backward)
    loop.optimizer.step(partial(loop.backward, slice(8)))
    weight = loop.model[3].weight
    torch.testing.assert_close(weight.grad, loop.optimizer.state[weight]["full_gradient"])


def test_saga_sizes_its_blocks_and_refuses_a_table_that_does_not_fit():
    weights = [torch.zeros(620_000, requires_grad=True)]
    assert SAGA(weights, 0.1, examples=500).block_size == 16
    assert SAGA(weights, 0.1, examples=50_000).block_size == 128
    with pytest.raises(InputError, match=r"needs 7.75 GB \(3,125 blocks.*block_size.*SVRG"):
        SAGA(weights, 0.1, examples=50_000, block_size=16)
    huge = SAGA(weights, 0.1, examples=10**7, block_size=1, table_gb=1e9)
    with pytest.raises(InputError, match="the free memory"):
        huge.step(block=0)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda w: SVRG(w, 0.1).step(), "pass a closure"),
        (lambda w: SVRG(w, 0.1).step(lambda: None), "snapshot before the first step"),
        (lambda w: SAGA(w, 0.1, examples=64).step(), "block="),
        (lambda w: SAGA(w, 0.1, examples=64).step(block=4), "from 0 to 3"),
        (lambda w: SGD(w, -0.1), "lr must be"),
        (lambda w: SAM(w, 0.1, momentum=1), "momentum must be"),
        (lambda w: SVRG(w, 0.1, iterate="mean"), "iterate must be"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(InputError, match=message):
        misuse([torch.zeros(2, requires_grad=True)])


@pytest.mark.parametrize("gradient_layout", [torch.channels_last, torch.contiguous_format])
def test_adamw_takes_torch_s_plain_steps_in_any_layout(gradient_layout):
    start = torch.randn(5, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    ours, theirs = (start.clone().requires_grad_() for _ in range(2))
    optimizers = AdamW([ours], 0.1), torch.optim.AdamW([theirs], 0.1, foreach=False)
    for _ in range(5):
        ours.grad = theirs.grad = torch.randn(5, 4, 3, 3).contiguous(memory_format=gradient_layout)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)
    assert optimizers[0].state_dict()["param_groups"][0]["fused"] is None
