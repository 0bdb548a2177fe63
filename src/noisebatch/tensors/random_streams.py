"""The global random streams of Python, NumPy and torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def _accelerator() -> Any:
    """The module of the accelerator in use, without starting one."""
    if torch.cuda.is_initialized():
        return torch.cuda
    return torch.mps if torch.backends.mps.is_available() else None


def random_state() -> dict[str, Any]:
    """Every global random stream, in types that `weights_only` loading accepts."""
    name, keys, *rest = np.random.get_state()
    accelerator = _accelerator()
    return {
        "python": random.getstate(),
        "numpy": (name, torch.from_numpy(np.asarray(keys, np.int64)), *rest),
        "torch": torch.get_rng_state(),
        "accelerator": accelerator.get_rng_state() if accelerator else None,
    }


def set_random_state(state: dict[str, Any]) -> None:
    name, keys, *rest = state["numpy"]
    random.setstate(state["python"])
    np.random.set_state((name, keys.numpy().astype(np.uint32), *rest))
    torch.set_rng_state(state["torch"])
    if state["accelerator"] is not None and (accelerator := _accelerator()):
        accelerator.set_rng_state(state["accelerator"])


@contextmanager
def random_streams_restored() -> Iterator[None]:
    state = random_state()
    try:
        yield
    finally:
        set_random_state(state)
