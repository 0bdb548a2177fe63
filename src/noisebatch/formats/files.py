"""Files that are written whole or not at all, and text that is read with one-line errors."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from tqdm import tqdm

from noisebatch.errors import InputError
from noisebatch.formats.migrations import format_of

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
BAR_DELAY = 0.5  # seconds


def transient_bar(label: str, **options: Any) -> tqdm[Any]:
    """On a terminal, and only while work lasts long enough to need one."""
    return tqdm(desc=label, leave=False, disable=None, delay=BAR_DELAY, **options)


class _CountedFile(io.FileIO):
    """Shows how much of it has been read."""

    def __init__(self, path: Path, bar: tqdm[Any]) -> None:
        super().__init__(str(path))
        self._bar = bar

    def readinto(self, buffer: Any) -> int:
        self._bar.update(count := super().readinto(buffer) or 0)
        return count


@contextmanager
def open_text(path: Path, encoding: str, setting: str | None = None) -> Iterator[IO[str]]:
    """Plain or compressed. `setting` is the one that names the encoding, if there is one."""
    try:
        codecs.lookup(encoding)
    except LookupError:
        raise InputError(f"{setting}: there is no encoding {encoding}") from None
    try:
        size, opener = path.stat().st_size, _OPENERS.get(path.suffix.lower(), nullcontext)
        with (
            transient_bar(f"Reading {path.name}", total=size, unit="B", unit_scale=True) as bar,
            io.BufferedReader(_CountedFile(path, bar)) as stored,
            opener(stored) as content,
            io.TextIOWrapper(content, encoding) as text,
        ):
            yield text
    except UnicodeError as error:
        advice = (
            f"set {setting} to the file's, such as cp1252 or utf-16"
            if setting
            else "save it as UTF-8"
        )
        raise InputError(f"cannot decode {path} ({error}); {advice}") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file in an error, which that of a full disk does not."""
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot write {path}: {error}") from error


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` only once it is whole and on disk."""
    partial = path.with_name(path.name + ".partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"cannot read {path}: it does not hold a JSON object")
    format_of(content, path)
    return content
