"""Decoded images, kept on disk for the next run."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from noisebatch.data.images import Pixels
from noisebatch.run_folder import atomic_write

log = logging.getLogger("noisebatch")

MAX_BYTES = 8e9


def cached_pixels(folder: Path, key: str, decode: Callable[[], Pixels]) -> Pixels:
    """What `decode` gave for this key before, or else gives now. A run never needs the cache."""
    path = folder / f"{key}.npy"
    with ExitStack() as stack:
        with suppress(OSError, EOFError, ValueError):  # not there, or damaged
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Ranks and parallel jobs wait for the first one's result.
            stack.enter_context(FileLock(folder / f"{key[:1]}.lock"))
            pixels: Pixels = np.load(path)
            path.touch()
            return pixels
        pixels = decode()
        if pixels.nbytes <= MAX_BYTES:
            try:
                _make_room(folder, pixels.nbytes)
                with atomic_write(path) as file:
                    np.save(file, pixels)
            except OSError as error:
                log.warning("the decoded images were not kept in %s: %s", folder, error)
    return pixels


def _make_room(folder: Path, needed: int) -> None:
    """Delete the entries that were used longest ago."""
    for path in sorted(folder.glob("*.npy*"), key=lambda path: -path.stat().st_mtime):
        if (needed := needed + path.stat().st_size) > MAX_BYTES:
            path.unlink()
