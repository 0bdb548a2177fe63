"""What a device has and does: its memory, its queue, its precision and its loss scale."""

import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
lazy import resource

import psutil
import torch
from torch import Tensor

Scale = Tensor | float
HOSTS = {"cpu"}


def on_host(tensor: Tensor) -> bool:
    """False on an accelerator, where launches and waits cost more than arithmetic."""
    return tensor.device.type in HOSTS


def synchronize(device: torch.device) -> None:
    """Wait for the device, so that a clock counts its work."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


class _QueuedMoment:
    """When a GPU gets to this point in its queue. Subtract two for the seconds between."""

    def __init__(self, device: torch.device) -> None:
        self.event = torch.cuda.Event(enable_timing=True)
        self.event.record(torch.cuda.current_stream(device))

    def __sub__(self, earlier: _QueuedMoment) -> float:
        self.event.synchronize()
        return float(earlier.event.elapsed_time(self.event)) / 1000


def now(device: torch.device) -> Any:
    """A moment in the device's work, noted without a wait."""
    return _QueuedMoment(device) if device.type == "cuda" else time.perf_counter()


def host_memory() -> int:
    return int(psutil.virtual_memory().total)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return int(psutil.virtual_memory().available)


def memory_in_use(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return int(psutil.Process().memory_info().rss)


def peak_memory(device: torch.device) -> int:
    """The most that this process has used."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def loss_scale(scaler: torch.amp.GradScaler | None, device: torch.device) -> Scale:
    """The scaler's factor, as a tensor: `get_scale` would wait for a GPU."""
    return 1.0 if scaler is None else scaler.scale(torch.ones((), device=device))


def full_precision(beside: Tensor) -> AbstractContextManager[Any]:
    """Autocast off, which would otherwise round statistics to 16 bits."""
    kind = "cpu" if beside.is_cpu else beside.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


@contextmanager
def without_tf32() -> Iterator[None]:
    """Products of float32 numbers keep all their bits. By default, cuDNN's keep ten."""
    backends = torch.backends
    kinds: list[Any] = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]  # type: ignore[attr-defined]
    with ExitStack() as undo:
        for kind in (*kinds, backends.mkldnn.matmul):  # type: ignore[attr-defined]
            if (before := kind.fp32_precision) in ("tf32", "bf16"):
                undo.callback(setattr, kind, "fp32_precision", before)
                kind.fp32_precision = "ieee"
        yield


def unscaled(values: Tensor, scale: Scale) -> Tensor:
    return values / scale if isinstance(scale, Tensor) or scale != 1 else values
