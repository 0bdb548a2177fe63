"""Decoded images, kept on disk for the next run."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock

from noisebatch.data.images.decoding import Decoded
from noisebatch.formats.files import atomic_write

log = logging.getLogger("noisebatch")

MAX_BYTES = 8e9


def cached(folder: Path, source: object, version: object, decode: Callable[[], Decoded]) -> Decoded:
    """What `decode` gave for this version of the source, or else gives now.

    A source has one entry, so images that were deleted from it do not linger. No run needs it.
    """
    name, wanted = (hashlib.sha256(ascii(key).encode()).hexdigest() for key in (source, version))
    path = folder / f"{name}.npz"
    with ExitStack() as stack:
        with suppress(OSError, EOFError, ValueError, KeyError, BadZipFile):  # absent or damaged
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Ranks and parallel jobs wait for the first one's result.
            stack.enter_context(FileLock(folder / f"{name[0]}.lock"))
            with path.open("rb") as file, np.load(file) as entry:
                if entry["version"] == wanted:
                    path.touch()
                    return Decoded(entry["pixels"], int(entry["checksum"]))
        decoded = decode()
        try:
            path.unlink(missing_ok=True)
            if decoded.pixels.nbytes <= MAX_BYTES:
                _make_room(folder, decoded.pixels.nbytes)
                with atomic_write(path) as new:
                    np.savez(new, version=wanted, **decoded._asdict())
        except OSError as error:
            log.warning("the decoded images were not kept: %s", error)
    return decoded


def _make_room(folder: Path, needed: int) -> None:
    """Delete the entries that were used longest ago."""
    for path in sorted(folder.glob("*.npz*"), key=lambda path: -path.stat().st_mtime):
        if (needed := needed + path.stat().st_size) > MAX_BYTES:
            path.unlink()
