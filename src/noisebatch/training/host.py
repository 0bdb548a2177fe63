"""The process that a run trains in: its device, its threads and its libraries' chatter."""

import ctypes
import logging
import platform
import warnings

import torch
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from noisebatch.config.build import Settings
from noisebatch.errors import InputError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def prepare_host(device: Settings) -> None:
    name = device["name"]
    if name in ("cuda", "mps") and not getattr(torch, name).is_available():
        raise InputError(f"device={name}: PyTorch finds no such GPU here; use device=cpu")
    if device["threads"] is not None:
        torch.set_num_threads(device["threads"])
    _quieten_libraries()
    keep_freed_memory()


def accelerator(device: Settings) -> str:
    """Apple's GPUs have no float64."""
    double = device["precision"].startswith("64")
    if double and device["name"] == "mps":
        raise InputError("device=mps has no float64; set device.precision=32-true or device=cpu")
    name: str = device["name"]
    return "cpu" if double and name == "auto" and not torch.cuda.is_available() else name


def _quieten_libraries() -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", module=r"lightning\..*", category=FutureWarning)
    warnings.filterwarnings("ignore", "This DataLoader will create")


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the system, and then every step faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 256 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
