"""Errors whose message is all that a user needs; the entry points print them as one line."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

# Each stops a run between two steps. submitit has Slurm send SIGUSR2 shortly before a time limit.
STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGUSR2")]


class NoisebatchError(Exception):
    """Base class of the errors that noisebatch raises on purpose."""


class InputError(NoisebatchError, ValueError):
    """A setting, file or model that cannot be used. The message names it."""


class Diverged(NoisebatchError):
    """The loss or the gradient stopped being finite."""


class OutOfMemory(NoisebatchError):
    """Something did not fit in memory, and could not be cut into smaller chunks."""


class Stopped(SystemExit):
    """A signal ended the run. Unlike an error, this also ends the rest of a sweep."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(128 + signal)
        self.message, self.signal = message, signal

    def __reduce__(self) -> tuple[type["Stopped"], tuple[str, int]]:
        return Stopped, (self.message, self.signal)


def is_out_of_memory(error: Exception) -> bool:
    """On the CPU, torch has no error type for it."""
    phrases = ("DefaultCPUAllocator", "out of memory", "bad_alloc")
    known = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return known or any(phrase in str(error) for phrase in phrases)


@contextmanager
def naming_memory_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemory(f"the model or the data does not fit in memory: {error}") from error
