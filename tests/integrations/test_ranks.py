"""The integrations on two real gloo processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import own
import pytest
import torch
from support import oracle

SCRIPTS = Path(own.__file__).parent


def test_a_users_own_ddp_trainer(tmp_path):
    for devices in "12":
        command = [sys.executable, SCRIPTS / "own_ddp.py", devices]
        subprocess.run(command, cwd=tmp_path, check=True, timeout=200)
    alone, *ranks = (json.loads(path.read_text()) for path in sorted(tmp_path.glob("*.json")))
    assert ranks[0] == ranks[1]
    assert max(alone["adaptive batch_size"]) > 32
    for name in alone:
        assert ranks[0][name] == pytest.approx(alone[name], rel=1e-6)


def test_measure_noise_finds_ddp_under_any_wrapper(tmp_path):
    command = [sys.executable, SCRIPTS / "own_wrapped_ddp.py"]
    processes = [subprocess.Popen([*command, rank], cwd=tmp_path) for rank in "01"]
    assert [process.wait(200) for process in processes] == [0, 0]
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01")
    assert first == second
    assert "1.weight is outside DistributedDataParallel" in first.pop("partly")
    model = own.Scaled(3)
    # A compiled model stays compiled, so each rank's pass is one micro-batch.
    for name, micro_batch in {"bare": 8, "inside": 8, "compiled": 32}.items():
        whole = oracle.loop(model, torch.nn.CrossEntropyLoss(), *own.blobs(64).tensors, micro_batch)
        expected = [64, whole.grad_variance, whole.example_variance / whole.signal]
        assert first[name] == pytest.approx(expected, rel=1e-4)


def test_fsdp2_and_a_static_graph_agree_across_ranks_and_with_one_process(tmp_path):
    command = [sys.executable, SCRIPTS / "own_sharded.py"]
    cluster = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "NODE_RANK": "0"}
    processes = [
        subprocess.Popen([*command, rank], cwd=tmp_path, env=cluster | {"LOCAL_RANK": rank})
        for rank in "01"
    ]
    assert [process.wait(200) for process in processes] == [0, 0]
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01")
    assert first == second
    alone, together = first
    for name, found in together.items():
        assert found == pytest.approx(alone.get(name, alone["auto"]), rel=1e-4, abs=1e-6), name
