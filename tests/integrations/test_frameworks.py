"""One job reads and trains alike in a plain loop, Accelerate, Fabric, Lightning and Trainer."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import own
import pytest
import pytorch_lightning
import torch
from support import oracle
from support.frameworks import CLIP, FRAMEWORKS, RATE, ROWS, Job, Network, X, Y, lightning
from torch import nn

from noisebatch.control import FixedController

EVERY_FRAMEWORK = pytest.mark.parametrize(
    "framework", [*FRAMEWORKS, partial(lightning, package=pytorch_lightning)]
)
LOOPS = ("plain", "accelerate", "fabric")


def by_hand(sizes, gain=lambda size: 1):
    """The weights after real batches of these sizes, and the statistics of the last."""
    layers = Network().layers
    optimizer = torch.optim.SGD(layers.parameters(), RATE, momentum=0.5)
    for x, y in zip(X.split(sizes), Y.split(sizes), strict=True):
        expected = oracle.loop(layers, nn.functional.cross_entropy, x, y, 4)
        optimizer.param_groups[0]["lr"] = RATE * gain(len(x))
        optimizer.zero_grad()
        nn.functional.cross_entropy(layers(x), y).backward()
        nn.utils.clip_grad_norm_(layers.parameters(), CLIP)
        optimizer.step()
    expected.signal += expected.example_variance / len(ROWS)
    return nn.utils.parameters_to_vector(layers.parameters()), expected


def steps_of(name, start, size):
    """A loop's first step shows its batch. The callbacks know it beforehand."""
    first = [start] * (name in LOOPS)
    whole, rest = divmod(len(ROWS) - sum(first), size)
    return first + [size] * whole + [rest] * bool(rest)


@EVERY_FRAMEWORK
@pytest.mark.parametrize("accumulated", [1, 3])
def test_a_monitor_reads_the_unclipped_step_and_changes_nothing(framework, accumulated):
    weights, noise, _ = framework(Job("watch", {"micro_batch": 4, "every": 1}, accumulated))
    torch.testing.assert_close(weights, framework(Job(None, {}, accumulated)).weights)
    oracle.assert_matches(noise.reading, by_hand(8 * accumulated)[1])


@EVERY_FRAMEWORK
@pytest.mark.parametrize("accumulated", [1, 2])
def test_larger_steps_equal_real_ones_and_the_optimizer_sees_no_others(framework, accumulated):
    pinned = FixedController(batch_size=80, micro_batch=4, coupling="sqrt")
    weights, noise, optimizer = framework(Job("adapt", {"controller": pinned}, accumulated))
    sizes = steps_of(getattr(framework, "__name__", ""), start := 8 * accumulated, 80)
    expected_weights, expected = by_hand(sizes, lambda size: (size / start) ** 0.5)
    torch.testing.assert_close(weights, expected_weights)
    oracle.assert_matches(noise.reading, expected)
    assert optimizer.updates == len(sizes)
    assert optimizer.param_groups[0]["lr"] == RATE


def test_two_ranks_agree_with_one_process_and_reduce_once_for_each_update(tmp_path):
    command = [sys.executable, Path(own.__file__).with_name("own_frameworks.py")]
    cluster = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "NODE_RANK": "0", "WORLD_SIZE": "2"}
    places = [os.environ | cluster | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    processes = [subprocess.Popen(command, cwd=tmp_path, env=place) for place in places]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")
    for (name, kind), (weights, reading, updates, reductions) in first.items():
        assert torch.equal(weights, second[name, kind][0]), (name, kind)
        assert reading == second[name, kind][1]
        assert reductions == updates, (name, kind)
        if kind == "uneven":
            assert updates < 16
            continue
        start = {"adapted": 32, "joined": 16}.get(kind)
        sizes = steps_of(name, start, 128) if start else [32] * 12
        expected_weights, expected = by_hand(sizes)
        torch.testing.assert_close(weights, expected_weights)
        assert updates == len(sizes)
        if reading is not None:
            assert reading == pytest.approx((sizes[-1], expected.grad_norm, expected.snr), rel=1e-4)
