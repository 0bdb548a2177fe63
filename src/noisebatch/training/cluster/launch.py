"""Starts one process for each rank on this machine, and ends them all if one fails."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from noisebatch.config.build import Settings
from noisebatch.config.startup import preload
from noisebatch.errors import (
    STOP_SIGNALS,
    InputError,
    NoisebatchError,
    Stopped,
    naming_memory_errors,
)
from noisebatch.runs.folder import RunFolder
lazy from noisebatch.tensors.ranks import Ranks
lazy from noisebatch.training.run import train

GRACE = 10  # seconds that the other ranks get to end by themselves
POLL = 0.05


def node_rank(device: Settings) -> int:
    """Where this machine stands among several, by Lightning's variables."""
    if device.get("num_nodes", 1) == 1:
        return 0
    if missing := {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} - os.environ.keys():
        raise InputError(f"device.num_nodes: set {', '.join(sorted(missing))} on every machine")
    if os.environ["NODE_RANK"] not in map(str, range(device["num_nodes"])):
        raise InputError(f"NODE_RANK must be from 0 to {device['num_nodes'] - 1}")
    return int(os.environ["NODE_RANK"])


def train_on_ranks(settings: Settings, folder: RunFolder, overrides: list[str] | None) -> float:
    device, environment = settings["device"], dict(os.environ)
    if device["num_nodes"] == 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "NODE_RANK": "0"}
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (scratch / "job").write_bytes(pickle.dumps((settings, folder, overrides, sys.path)))
        ranks = []
        for local in range(device["devices"]):
            rank = subprocess.Popen(
                [sys.executable, "-m", __name__, scratch],
                stdin=subprocess.PIPE,
                env=environment | {"LOCAL_RANK": str(local)},
                start_new_session=True,  # so that a Ctrl-C arrives once, from here
            )
            ranks.append(stack.enter_context(rank))
            stack.callback(rank.kill)
        received, first_failed = _supervise(ranks, stack)
        files = [scratch / str(local) for local in range(len(ranks))]
        outcomes = [pickle.loads(file.read_bytes()) for file in files if file.exists()]
    for outcome in outcomes:
        if isinstance(outcome, NoisebatchError | OSError | Stopped):
            raise outcome
    if first_failed is None:
        return float(outcomes[0])
    advice = f"; continue with {folder.resume_command}" if folder.config.exists() else ""
    if received:
        raise Stopped(f"stopped by {signal.Signals(received).name}{advice}", received)
    if (status := ranks[first_failed].returncode) < 0:
        name = signal.Signals(-status).name
        raise NoisebatchError(f"rank {first_failed} was ended by {name}{advice}")
    crashes = sorted(outcome for outcome in outcomes if isinstance(outcome, tuple))
    print(*(text for _, text in crashes[:1]), file=sys.stderr)  # the others follow from the first
    raise NoisebatchError(f"a rank failed{advice}")


def _supervise(ranks: list[subprocess.Popen[bytes]], stack: ExitStack) -> tuple[int, int | None]:
    """Wait for the ranks. Returns the signal that was passed on, and the first rank to fail."""
    received, first_failed, deadline = 0, None, float("inf")

    def pass_on(number: int, _: object) -> None:
        nonlocal received
        received = number
        for rank in ranks:
            rank.send_signal(number)

    for number in STOP_SIGNALS:
        earlier = signal.signal(number, pass_on)
        stack.callback(signal.signal, number, earlier)
    while True:
        statuses = [rank.poll() for rank in ranks]
        if first_failed is None and any(statuses):
            first_failed = min((s, local) for local, s in enumerate(statuses) if s)[1]
            deadline = time.monotonic() + GRACE
        if None not in statuses or time.monotonic() > deadline:
            return received, first_failed
        time.sleep(POLL)


def _end_with_the_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _be_a_rank(scratch: Path) -> None:
    threading.Thread(target=_end_with_the_launcher, daemon=True).start()
    settings, folder, overrides, sys.path[:] = pickle.loads((scratch / "job").read_bytes())
    device, local = settings["device"], int(os.environ["LOCAL_RANK"])
    outcome: Any
    try:
        preload("noisebatch.training.run")

        index = int(os.environ["NODE_RANK"]) * device["devices"] + local
        ranks = Ranks(index, device["num_nodes"] * device["devices"])
        with naming_memory_errors():
            outcome = train(settings, folder, overrides, ranks)
    except (NoisebatchError, OSError, Stopped) as error:
        outcome = error
    except BaseException:
        outcome = time.monotonic(), traceback.format_exc()
    (scratch / str(local)).write_bytes(pickle.dumps(outcome))
    sys.stdout.flush()
    # Tearing down a process group waits for ranks that may be gone.
    os._exit(0 if isinstance(outcome, float) else 1)


if __name__ == "__main__":
    _be_a_rank(Path(sys.argv[1]))
