"""Two real gloo processes on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import own
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.runs import PLANE, Outcome

from noisebatch import load_model
from noisebatch.data.order import Order
from noisebatch.data.splits import Holdout
from noisebatch.data.streamed import StreamedSplit
from noisebatch.tensors.ranks import Ranks

DDP = "device=ddp device.accelerator=cpu"
DIGITS = "model.widths=[4] model.hidden=8 data.crop=1 data.flip=true controller.C=3"
COUPLED = f"{PLANE} +model.batch_norm=true +model.dropout=0.2 data.workers=1 controller.C=16"
BRANCHING = f"{PLANE} model._target_=own.Branching optimizer.weight_decay=0.1 budget.steps=25"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
COMMAND = [sys.executable, "-m", "noisebatch.train", "progress_bar=false"]


def assert_close_runs(run, expected):
    assert run.column("batch_size") == expected.column("batch_size")
    for row, other in zip(run.rows, expected.rows, strict=True):
        assert row | {"seconds": 0} == pytest.approx(other | {"seconds": 0}, rel=1e-6)
    torch.testing.assert_close(run.weights, expected.weights, rtol=1e-7, atol=1e-9)
    assert run.summary["test_loss"] == pytest.approx(expected.summary["test_loss"], rel=1e-7)


@pytest.mark.parametrize(
    "settings",
    [
        f"{DIGITS} budget.samples=2001 loss._target_=torch.nn.CrossEntropyLoss "
        "+loss.weight=[1,2,3,1,1,1,9,1,1,1] device.chunk_size=32 optimizer=sam",
        f"{PLANE} optimizer=svrg controller.C=8 penalty.l2=0.01 budget.steps=25",
        f"{BRANCHING} controller.C=8",
        f"{BRANCHING} controller.C=8 +model.reentrant=true",
    ],
    ids=["weighted chunks", "svrg", "unused layers", "reentrant and sparse"],
)
def test_two_ranks_match_one_process(train, settings):
    settings += " device.precision=64"
    shared, alone = train(f"{DDP} {settings}"), train(settings)
    assert len(set(alone.column("batch_size"))) > 2
    assert_close_runs(shared, alone)


def test_two_machines_match_one_process(train, tmp_path):
    settings = f"{DIGITS} budget.steps=10 device.precision=64"
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    words = f"{DDP} device.devices=1 device.num_nodes=2 {settings}".split()
    nodes = [
        subprocess.Popen(
            [*COMMAND, *words, f"hydra.run.dir={tmp_path / node}"],
            env=os.environ | meeting | {"NODE_RANK": node},
        )
        for node in "01"
    ]
    assert [node.wait(200) for node in nodes] == [0, 0]
    assert not (tmp_path / "1").exists(), "only rank 0 writes"
    assert_close_runs(Outcome(tmp_path / "0"), train(settings))


def test_a_killed_rank_ends_the_run_and_it_resumes(train, tmp_path):
    settings = f"{DDP} {COUPLED} budget.steps=150 checkpoint.every_steps=7"
    killed = Outcome(tmp_path / "killed")
    launcher = subprocess.Popen(
        [*COMMAND, *settings.split(), f"hydra.run.dir={killed.folder}"],
        stderr=subprocess.PIPE,
        text=True,
    )
    table = killed.folder / "metrics.csv"
    while launcher.poll() is None and not (table.exists() and table.read_text().count("\n") > 20):
        time.sleep(0.01)
    ranks = psutil.Process(launcher.pid).children()
    next(rank for rank in ranks if rank.environ()["LOCAL_RANK"] == "1").send_signal(signal.SIGKILL)
    message = launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 1
    assert "rank 1 was ended by SIGKILL" in message
    assert not any(rank.is_running() for rank in ranks)
    train(f"resume={killed.folder}", folder=killed.folder).assert_same_run_as(train(settings))


def test_torchrun_matches_one_process_in_one_folder_and_survives_a_killed_rank(train, tmp_path):
    settings = f"{DIGITS} budget.steps=150 checkpoint.every_steps=7 device.precision=64 device=cpu"
    agent = subprocess.Popen([*TORCHRUN, "--max-restarts=2", *COMMAND[1:], *settings.split()])
    while agent.poll() is None and not any(
        table.read_text().count("\n") > 20 for table in tmp_path.glob("outputs/*/metrics.csv")
    ):
        time.sleep(0.01)
    ranks = psutil.Process(agent.pid).children()
    next(rank for rank in ranks if rank.environ()["RANK"] == "1").kill()
    assert agent.wait(200) == 0
    (folder,) = (tmp_path / "outputs").iterdir()
    assert_close_runs(Outcome(folder), train(settings))


def test_sruns_tasks_are_ranks_and_a_requeued_job_goes_on(train, tmp_path):
    settings = f"{PLANE} budget.steps=30 device.precision=64 loss._target_=own.SignallingLoss"
    with socket.create_server(("127.0.0.1", 0)) as free:
        step = {"MASTER_PORT": str(free.getsockname()[1]), "SLURM_NODELIST": "127.0.0.1"}
    step |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_NODEID": "0"}

    def srun(*own_variables):
        tasks = [
            subprocess.Popen(
                [*COMMAND, *DDP.split(), *settings.split()],
                env=os.environ | step | {"SLURM_JOB_ID": "7", "SLURM_LOCALID": str(task)} | own,
            )
            for task, own in enumerate(own_variables)
        ]
        return [task.wait(200) for task in tasks]

    assert srun({}, {"SEND": "SIGTERM:15"}) == [128 + signal.SIGTERM] * 2
    assert srun(*[{"SLURM_RESTART_COUNT": "1"}] * 2) == [0, 0]
    (folder,) = (tmp_path / "outputs").iterdir()
    assert_close_runs(Outcome(folder), train(settings))


def test_a_step_sends_its_buckets_early_and_one_message(tmp_path):
    script, benchmarks = Path(own.__file__).with_name("own_counted_ddp.py"), "../../benchmarks"
    settings = "device=cpu model=mlp model.widths=[600,600,600] device.chunk_size=16 noise.every=2"
    output = subprocess.check_output(
        [*TORCHRUN, script, *settings.split(), "budget.steps=8", "evaluation.times=1"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(script.parent / benchmarks)},
    )
    steps = json.loads(output.splitlines()[-1])[2:-2]
    for step in steps:
        *earlier_chunks, last = " ".join(step["sent"]).split("end of backward")[:-1]
        assert earlier_chunks and not "".join(earlier_chunks).strip() and last == " bucket "
        assert step["sent"][-3:] == ["end of backward", "bucket", "all_reduce"]
    assert [len(step["waits"]) for step in steps] == [1, 0, 1, 0]


def test_batch_norm_buffers_stay_in_step_and_validation_counts_each_example_once(train):
    run = train(f"{DDP} {COUPLED} data.val_fraction=0.1025 budget.steps=9 controller=curvature")
    data = own.Plane()
    ids = Holdout(0.1025).deal(torch.zeros(400).long().numpy(), False, False)[1]
    errors = load_model(run.folder).predict(data.x[ids])[:, 0] - torch.tensor(data.y[ids])
    assert len(ids) == 41
    assert run.summary["val_loss"] == pytest.approx(errors.square().mean().item(), rel=1e-5)
    assert run.summary["val_rmse"] ** 2 == pytest.approx(run.summary["val_loss"], rel=1e-5)


def test_a_sweep_of_ddp_runs_goes_on_past_a_refusal(train):
    sweep = train(
        f"-m {DDP} {PLANE} optimizer=saga,adamw controller=auto budget.steps=20", fails=True
    )
    assert "cannot share its table" in sweep.stderr
    assert Outcome(sweep.folder / "1").summary["step_cost"] > 0


@given(examples=st.integers(1, 300), unit=st.integers(1, 20), count=st.integers(1, 5))
def test_ranks_share_a_batch_and_none_is_idle(examples, unit, count):
    parts = [range(examples)[Ranks(index, count).rows(examples, unit)] for index in range(count)]
    assert [row for part in parts for row in part] == list(range(examples))
    assert all(parts) or examples < count


@pytest.mark.parametrize("workers", [0, 1])
def test_each_rank_loads_only_its_own_examples(workers):
    pairs = [(torch.zeros(1), 0)] * 50
    split, order = StreamedSplit(pairs, Order(50, 0).dealt, workers), Order(50, 1)
    readers = [split.reader(order, 201, Ranks(index, 3)) for index in range(3)]
    position = 201
    for size in (7, 48, 3, 50):
        ids = torch.full((size,), -1)
        for batch, rows in (reader.take(size, 4) for reader in readers):
            assert (ids[rows] == -1).all()
            ids[rows] = batch.ids
        assert ids.tolist() == order.ids(position, size).tolist()
        position += size
