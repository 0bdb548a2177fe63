"""What a device has and does: its memory, and the loss scale of its 16-bit training."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import psutil
import torch
from torch import Tensor

Scale = Tensor | float


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return int(psutil.virtual_memory().total)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return int(psutil.virtual_memory().available)


def loss_scale(scaler: torch.amp.GradScaler | None, device: torch.device) -> Scale:
    """The scaler's factor, as a tensor: `get_scale` would wait for a GPU."""
    return 1.0 if scaler is None else scaler.scale(torch.ones((), device=device))


def full_precision(beside: Tensor) -> AbstractContextManager[Any]:
    """Autocast off, which would otherwise round statistics to 16 bits."""
    kind = "cpu" if beside.is_cpu else beside.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def unscaled(values: Tensor, scale: Scale) -> Tensor:
    return values / scale if isinstance(scale, Tensor) or scale != 1 else values
