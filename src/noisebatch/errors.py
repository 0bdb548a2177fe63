"""Errors whose message is all that a user needs, and the requirements on values that raise them."""

import logging
import math
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any, NamedTuple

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

    def __reduce__(self) -> tuple[type[Stopped], tuple[str, int]]:
        return Stopped, (self.message, self.signal)


def some_of(names: Sequence[str], most: int = 6) -> str:
    """A list that is short enough for a message."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return (", ".join(names[:most]) or "nothing") + more


def is_out_of_memory(error: Exception) -> bool:
    """Whether an allocation failed. On the CPU, only the message tells."""
    phrases = ("DefaultCPUAllocator", "out of memory", "bad_alloc")
    known = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return known or any(phrase in str(error) for phrase in phrases)


@contextmanager
def naming_memory_errors() -> Iterator[None]:
    """Turn a failed allocation into `OutOfMemory`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemory(f"the model or the data does not fit in memory: {error}") from error


@contextmanager
def showing_warnings() -> Iterator[None]:
    """Write our warnings to standard error. Hydra's handler would mix them with the results."""
    log, handler = logging.getLogger("noisebatch"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    log.addHandler(handler)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.propagate = True


class Requirement(NamedTuple):
    """What a value must be, in words and as a test."""

    words: str
    holds: Callable[[Any], bool]

    def check(self, **values: Any) -> None:
        for name, value in values.items():
            if not self.holds(value):
                raise InputError(f"{name} must be {self.words}, not {value!r}")


def number(words: str, holds: Callable[[Any], bool]) -> Requirement:
    return Requirement(words, lambda value: isinstance(value, Real) and holds(value))


def between(lowest: float, highest: float) -> Requirement:
    return number(f"from {lowest} to {highest}", lambda value: lowest <= value <= highest)


def whole_from(lowest: int) -> Requirement:
    words = f"a whole number of at least {lowest}"
    return number(words, lambda value: value >= lowest and isinstance(value, Integral))


def one_of(*choices: str | None) -> Requirement:
    return Requirement(f"one of {', '.join(map(str, choices))}", lambda value: value in choices)


POSITIVE = number("positive and finite", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = number("finite and at least 0", lambda value: 0 <= value < math.inf)
FRACTION = number("in [0, 1)", lambda value: 0 <= value < 1)
