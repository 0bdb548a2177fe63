"""Errors whose message is all that a user needs; the entry points print them as one line."""

import signal

# Each stops a run between two steps. submitit has Slurm send SIGUSR2 shortly before a time limit.
STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGUSR2")]


class NoisebatchError(Exception):
    """Base class of the errors that noisebatch raises on purpose."""


class InputError(NoisebatchError, ValueError):
    """A setting, file or model that cannot be used. The message names it."""


class Diverged(NoisebatchError):
    """The loss or the gradient stopped being finite."""


class OutOfMemory(NoisebatchError):
    """A pass did not fit in memory, and could not be cut into smaller chunks."""


class Stopped(SystemExit):
    """A signal ended the run. Unlike an error, this also ends the rest of a sweep."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(128 + signal)
        self.message, self.signal = message, signal

    def __reduce__(self) -> tuple[type["Stopped"], tuple[str, int]]:
        return Stopped, (self.message, self.signal)
