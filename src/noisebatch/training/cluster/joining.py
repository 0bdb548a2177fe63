"""A rank that torchrun or srun has started: its place, its run folder, and its restarts."""

import hashlib
import os
import time
import uuid
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

lazy from lightning.pytorch.plugins.environments import SLURMEnvironment
lazy from torch import cuda, distributed
lazy from torch.distributed import PrefixStore  # type: ignore[attr-defined]
lazy from torch.distributed.rendezvous import rendezvous

from noisebatch.config.build import Settings
from noisebatch.config.startup import preload
from noisebatch.errors import InputError
from noisebatch.formats.files import atomic_write
from noisebatch.runs.folder import RunFolder
from noisebatch.runs.working_dir import working_in
lazy from noisebatch.tensors.ranks import Ranks
lazy from noisebatch.training.run import train

POLL = 0.002  # seconds
MARKS = ".hydra/launch"  # in a run folder: what tells a restarted launch that the run is its own


def is_launched(device: Settings) -> bool:
    """Whether this process is one rank. srun's tasks may also be separate runs, or whole nodes."""
    if {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys():
        return True
    has_peers = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    return has_peers and device["name"] == "ddp" and "NODE_RANK" not in os.environ


def train_as_rank(settings: Settings, folder: RunFolder, overrides: list[str] | None) -> float:
    """`overrides` is None for a resume. Every rank takes rank 0's folder."""
    preload("noisebatch.training.run")

    if "RANK" not in os.environ:
        os.environ.update(_from_slurm())
    count, local = int(os.environ["WORLD_SIZE"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    ranks = Ranks(int(os.environ["RANK"]), count)
    os.environ["NODE_RANK"] = str(ranks.index // local)
    device = _spread(settings["device"], count, local, is_new=overrides is not None)
    on_gpus = device["accelerator"] != "cpu" and cuda.is_available()
    store, *_ = next(rendezvous("env://", ranks.index, count))
    store = PrefixStore(_agree_on_a_word(store, ranks.index, count), store)
    backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
    distributed.init_process_group(backend, store=store, rank=ranks.index, world_size=count)
    earlier = _earlier_attempt(folder, overrides) if ranks.leads and overrides is not None else None
    own, (folder, earlier) = folder, ranks.gather_objects((folder, earlier))[0]
    if earlier is not None:
        folder, settings, overrides = earlier, earlier.read_config_to_resume(), None
    if own.path != folder.path:
        with suppress(OSError):  # Hydra made it, and a rank that is killed would leave it empty
            own.path.rmdir()
    with (
        folder.claimed(new=overrides is not None) if ranks.leads else nullcontext(),
        working_in(settings["working_dir"]),
    ):
        if ranks.leads and overrides is not None:
            with atomic_write(folder.path / MARKS) as file:
                file.write(" ".join(_marks(overrides).values()).encode())
        return train(settings | {"device": device}, folder, overrides, ranks)


def _agree_on_a_word(store: Any, rank: int, count: int) -> str:
    """A new one. torchrun's store outlives a restart, with the addresses of the dead in it."""
    word = uuid.uuid4().hex
    if rank:
        store.set(f"asks/{rank}", word)
        word = str(store.get(f"answer/{word}"), "ascii")
        store.set(f"{word}/{rank}", "")
        return word
    for other in range(1, count):
        while not store.check([f"{word}/{other}"]):
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", word)
            time.sleep(POLL)
    return word


def _from_slurm() -> dict[str, str]:
    """srun's variables, under torchrun's names."""

    tasks, nodes, node, local = (
        int(os.environ[f"SLURM_{name}"])
        for name in ("STEP_NUM_TASKS", "STEP_NUM_NODES", "NODEID", "LOCALID")
    )
    slurm = SLURMEnvironment(auto_requeue=False)
    found = {"RANK": node * (tasks // nodes) + local, "LOCAL_RANK": local, "WORLD_SIZE": tasks}
    found |= {"LOCAL_WORLD_SIZE": tasks // nodes, "MASTER_PORT": slurm.main_port}
    return {name: str(value) for name, value in found.items()} | {"MASTER_ADDR": slurm.main_address}


def _spread(device: Settings, count: int, local: int, is_new: bool) -> Settings:
    """The device settings of `count` ranks, of which `local` are on each machine."""
    if count % local:
        raise InputError(f"every machine must have as many ranks; {count} cannot be so divided")
    if not is_new and count != (had := device.get("devices", 1) * device.get("num_nodes", 1)):
        raise InputError(f"resume: the run had {had} ranks, and {count} were started")
    accelerator = device.get("accelerator", device["name"])
    if accelerator == "mps":
        raise InputError("device=mps cannot have several ranks; use device=cpu")
    shape = {"devices": local, "num_nodes": count // local}
    return device | {"name": "ddp", "accelerator": accelerator} | shape


def _marks(overrides: list[str]) -> dict[str, str]:
    """For each launcher at work, a word that stays the same when it starts this command again."""
    launches = {"slurm": os.environ.get("SLURM_JOB_ID")}
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # AGENT/attempt_N/RANK/error.json
        launches["torchrun"] = str(Path(error_file).parents[2])
    return {
        launcher: hashlib.sha256(repr((launch, overrides)).encode()).hexdigest()
        for launcher, launch in launches.items()
        if launch
    }


def _earlier_attempt(folder: RunFolder, overrides: list[str]) -> RunFolder | None:
    marks = _marks(overrides)
    if not int(os.environ.get("SLURM_RESTART_COUNT", 0)):  # one job may repeat a command at will
        marks.pop("slurm", None)
    for file in sorted(folder.path.parent.glob(f"*/{MARKS}"), reverse=True):
        found = RunFolder(file.parents[1])
        if set(file.read_text().split()) & set(marks.values()) and found.config.exists():
            return found
    return None
