"""The process that a run trains in: its device, its threads and its libraries' chatter."""

import ctypes
import logging
import platform
import warnings

import torch
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from PIL import Image

from noisebatch.config.build import Settings
from noisebatch.errors import InputError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_THREADS = torch.get_num_threads()  # before a sweep's first job changes it


def prepare_host(device: Settings) -> None:
    name = _asked_for(device)
    if name in ("cuda", "mps") and not getattr(torch, name).is_available():
        raise InputError(f"device={name}: PyTorch finds no such GPU here; use device=cpu")
    if name == "cuda" and device.get("devices", 1) > torch.cuda.device_count():
        raise InputError(
            f"device.devices: PyTorch finds only {torch.cuda.device_count()} GPUs here"
        )
    torch.set_num_threads(device["threads"] or max(_THREADS // device.get("devices", 1), 1))
    if torch.cuda.is_initialized():  # by a sweep's earlier job
        torch.cuda.reset_peak_memory_stats()
    _quieten_libraries()
    keep_freed_memory()


def _asked_for(device: Settings) -> str:
    name = str(device.get("accelerator", device["name"]))
    if device["name"] == "ddp" and name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    return name


def accelerator(device: Settings) -> str:
    """Lightning's name for the device. Apple's GPUs have no float64, so `auto` passes them over."""
    double = device["precision"].startswith("64")
    if double and device["name"] == "mps":
        raise InputError("device=mps has no float64; set device.precision=32-true or device=cpu")
    name = _asked_for(device)
    return "cpu" if double and name == "auto" and not torch.cuda.is_available() else name


def _quieten_libraries() -> None:
    for name in (
        "pytorch_lightning",
        "lightning.pytorch",
        "lightning.fabric",
        "timm",
        "httpx",
        "httpx2",
    ):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it looks for CUDA
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", module=r"lightning\..*", category=FutureWarning)
    warnings.filterwarnings("ignore", "Grad strides do not match")  # on axes of size one
    warnings.filterwarnings("ignore", "This DataLoader will create")
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    warnings.filterwarnings("ignore", "No (posi|nega)tive samples")  # a metric, on one small batch


def keep_freed_memory() -> None:
    """Stop glibc from giving large blocks back to the system, which every step would fault in."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 256 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
