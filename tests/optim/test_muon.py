"""Muon and Adam's half-life, against plain versions."""

import copy
import math

import pytest
import torch
from torch import nn

from noisebatch.errors import InputError
from noisebatch.optim import Muon
from noisebatch.optim.adamw import AdamW
from noisebatch.tensors.orthogonal import orthogonalized
from noisebatch.tensors.spectra import looks_trained


def by_singular_values(matrix):
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm(4)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values @ right).to(matrix.dtype)


@pytest.mark.parametrize("shape", [(8, 8), (6, 40), (40, 6), (2, 3)])
def test_the_steps_act_on_the_singular_values(shape, device):
    matrix = torch.randn(shape)
    found = orthogonalized(matrix.to(device)).cpu()
    torch.testing.assert_close(found, by_singular_values(matrix), rtol=0, atol=1e-3)


def test_blocks_are_treated_apart():
    matrix = torch.randn(11, 30)
    expected = torch.cat([by_singular_values(part) for part in matrix.split(4)])
    torch.testing.assert_close(orthogonalized(matrix, 4), expected, rtol=0, atol=1e-3)
    torch.testing.assert_close(orthogonalized(matrix.T, 4), expected.T, rtol=0, atol=1e-3)


@pytest.mark.parametrize("size", [0.0, 1e-12, 1e12])
def test_a_gradient_of_rank_one_and_any_size_gives_a_bounded_step(size):
    matrix = size * torch.outer(torch.randn(64), torch.randn(500))
    assert torch.linalg.matrix_norm(orthogonalized(matrix), 2) <= 1.3 * bool(size)


def network():
    layers = [nn.Embedding(9, 4), nn.Unflatten(1, (3, 1)), nn.Conv2d(3, 5, (1, 2)), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(15, 6), nn.LayerNorm(6), nn.Linear(6, 3)).double()
    return model.to(memory_format=torch.channels_last)


def test_muon_is_its_plain_version():
    model, rate, decay = network(), 0.05, 0.3
    twin, optimizer = copy.deepcopy(model), Muon(model, rate, weight_decay=decay)
    sizes = {p: p.detach().square().mean().sqrt().item() for p in twin.parameters()}
    hidden = {p: torch.zeros_like(p) for p in (twin[2].weight, twin[4].weight)}
    groups = [
        {"params": [p], "lr": rate * (5 * sizes[p] if p.ndim > 1 else 0.25)}
        for p in twin.parameters()
        if p not in hidden
    ]
    adam = torch.optim.Adam(groups, betas=(0.9, 0.99))
    for _ in range(4):
        x, y = torch.randint(9, (8, 3)), torch.randint(3, (8,))
        for each in (model, twin):
            each.zero_grad()
            nn.functional.cross_entropy(each(x), y).backward()
        optimizer.step()
        with torch.no_grad():
            for p in (p for p in twin.parameters() if p.ndim > 1):
                p *= 1 - rate * decay
            adam.step()
            for p, mean in hidden.items():
                mean.copy_(0.85 * mean + 0.15 * p.grad)
                rows = by_singular_values((0.15 * p.grad + 0.85 * mean).flatten(1))
                p -= rate * sizes[p] * math.sqrt(max(rows.shape)) * rows.reshape(p.shape)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_weights_that_start_at_zero_move_and_their_scale_is_saved():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))
    nn.init.zeros_(model[1].weight)
    optimizer = Muon(model)
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    assert model[1].weight.any()
    (later := Muon(model)).load_state_dict(optimizer.state_dict())
    assert [g["scale"] for g in later.param_groups] == [g["scale"] for g in optimizer.param_groups]


def test_muon_asks_for_the_model():
    with pytest.raises(InputError, match="the model itself"):
        Muon(nn.Linear(2, 2).parameters())


def test_adams_second_beta_keeps_its_half_life_in_examples():
    weight = nn.Parameter(torch.zeros(3, dtype=torch.float64))
    optimizer = AdamW([weight], 1.0, weight_decay=0)
    optimizer.half_life = "examples"
    for step, multiple in enumerate([1, 1, 8, 8, 0.5, 1], 1):
        optimizer.set_batch(multiple)
        assert optimizer.param_groups[0]["betas"][1] == pytest.approx(0.999**multiple)
        weight.grad = torch.full_like(weight, 3.0)
        optimizer.step()
        assert weight[0].item() == pytest.approx(-step), "a steady gradient gives steps of 1"


@pytest.mark.parametrize("start", [nn.init.normal_, nn.init.kaiming_uniform_, nn.init.orthogonal_])
def test_trained_weights_are_told_from_random_ones(start):
    model = nn.Sequential(
        nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 9)
    )
    for layer in model[::2]:
        start(layer.weight).data.mul_(0.1)
    assert not looks_trained(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x := torch.randn(32, 20)), x[:, :3].argmax(1)).backward()
        optimizer.step()
    assert looks_trained(model)
