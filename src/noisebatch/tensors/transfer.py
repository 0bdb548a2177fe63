"""Numbers on their way to a device and back, with no wait for what it has queued."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda" and tensor.is_cpu and tensor.layout is torch.strided:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def constant(values: Any, like: Tensor) -> Tensor:
    """A number or nested tuples of them, kept on the device. Never write to it."""
    return _constant(values, like.dtype, like.device)


@lru_cache(maxsize=1024)
def _constant(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return upload(torch.tensor(values, dtype=dtype, device="cpu"), device)


class Download:
    """A vector that leaves the device once the work queued so far is done."""

    def __init__(self, vector: Tensor) -> None:
        self._vector, self._arrival = vector, None
        if vector.is_cuda:
            self._vector = vector.to("cpu", non_blocking=True)
            self._arrival = torch.cuda.current_stream(vector.device).record_event()

    def numbers(self) -> list[float]:
        """Waits for the vector, but not for any work that was queued after it."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._vector.tolist()
