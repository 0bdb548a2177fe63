"""A folder of class folders, with or without `train/`, `val/` and `test/` above them."""

import logging
import os
import unicodedata
import zlib
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import PIL

from noisebatch.data.images import decoding
from noisebatch.data.images.cache import cached
from noisebatch.data.images.decoding import Decoded, ImageFiles, decode_all
from noisebatch.data.images.pixels import image_spec, image_splits
from noisebatch.data.order import Ids
from noisebatch.data.splits import Holdout, Splits
from noisebatch.data.streamed import StreamedSplit
from noisebatch.errors import InputError

log = logging.getLogger("noisebatch")

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".heic"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm"),
)
SPLIT_NAMES = (("train", "training"), ("val", "valid", "validation"), ("test", "testing"))
FEW_FILES, FEW_BYTES = 5000, 50e6  # decoded in under a second, so not worth a cache

# Each file's path, label, length and time of change.
Listing = tuple[tuple[str, int, int, int], ...]
Part = tuple[ImageFiles, Decoded]


def load(
    holdout: Holdout,
    path: str,
    image_size: int,
    memory_gb: float,
    workers: int,
    cache: str | None = None,
) -> Splits:
    folders = _split_folders(Path(path))
    assert folders[0] is not None
    classes = list(_class_files(folders[0]))
    if len(classes) < 2:
        raise InputError(
            f"data.path: {folders[0]} must hold a folder of images for each of at least two "
            f"classes; found {len(classes)}"
        )
    listings = [_listing(folder, classes) if folder else None for folder in folders]
    for folder, listing in zip(folders, listings, strict=True):
        if folder and not listing:
            log.warning("%s has no class folders of images, so it is left out", folder)
    count = sum(len(listing) for listing in listings if listing)
    fits = count * image_size**2 * 3 <= memory_gb * 1e9
    parts = [
        _read(str(folder), listing, image_size, fits, workers, cache) if listing else None
        for folder, listing in zip(folders, listings, strict=True)
    ]
    if not fits:
        return _streamed(parts, classes, holdout, workers)
    train, val, test = (part and (part[1].pixels, part[0].labels) for part in parts)
    assert train is not None
    return image_splits(train, val, test, classes, holdout)


def _visible(folder: Path | str) -> list[os.DirEntry[str]]:
    try:
        entries = [e for e in os.scandir(folder) if e.name[0] != "." and e.name != "__MACOSX"]
    except OSError as error:
        raise InputError(f"data.path: cannot list {folder}: {error.strerror}") from error
    return sorted(entries, key=_name)


def _name(entry: os.DirEntry[str]) -> str:
    # macOS writes an accent as a character of its own, and other systems do not.
    return unicodedata.normalize("NFC", entry.name)


def _split_folders(root: Path) -> list[Path | None]:
    folders = {entry.name.lower(): Path(entry) for entry in _visible(root) if entry.is_dir()}
    found = [next((folders[n] for n in names if n in folders), None) for names in SPLIT_NAMES]
    # A `train` folder with no class folders in it is a class itself, as among vehicles.
    if found[0] and any(entry.is_dir() for entry in _visible(found[0])):
        return found
    return [root, None, None]


def _images_under(folder: Path | str) -> Iterator[os.DirEntry[str]]:
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _images_under(entry.path)
        elif entry.name.lower().endswith(SUFFIXES):
            yield entry


def _class_files(folder: Path) -> dict[str, Iterator[os.DirEntry[str]]]:
    """The classes that have any image."""
    entries = (e for e in _visible(folder) if e.is_dir() and any(_images_under(e.path)))
    return {_name(entry): _images_under(entry.path) for entry in entries}


def _listing(folder: Path, classes: list[str]) -> Listing:
    files = _class_files(folder)
    if unknown := [name for name in files if name not in classes]:
        raise InputError(f"data.path: {folder / unknown[0]} is not a class of the training folder")
    try:
        return tuple(
            (entry.path, label, (status := entry.stat()).st_size, status.st_mtime_ns)
            for label, name in enumerate(classes)
            for entry in files.get(name, ())
        )
    except OSError as error:
        raise InputError(f"cannot read the image {error.filename}: {error.strerror}") from error


@lru_cache(maxsize=3)  # a sweep's jobs share one decode
def _read(
    folder: str, listing: Listing, size: int, keep: bool, workers: int, cache: str | None
) -> Part:
    """Decode every image, so that a corrupt one is found before training starts."""
    files = ImageFiles([row[0] for row in listing], [row[1] for row in listing], size)
    decode = partial(decode_all, files, keep, workers)
    if cache is None or (len(listing) < FEW_FILES and sum(row[2] for row in listing) < FEW_BYTES):
        return files, decode()
    version = (listing, keep, PIL.__version__, Path(decoding.__file__).read_bytes())
    return files, cached(Path(cache).expanduser() / "images", (folder, size), version, decode)


def _streamed(
    parts: list[Part | None], classes: list[str], holdout: Holdout, workers: int
) -> Splits:
    def split(part: Part, members: Ids | None = None) -> StreamedSplit:
        files, decoded = part
        members = np.arange(len(files)) if members is None else members
        checksum = zlib.crc32(files.labels.data, decoded.checksum)
        return StreamedSplit(files, members, workers, f", checksum {checksum:08x}", files.parcel)

    train, *others = parts
    assert train is not None
    files, given = train[0], (part and split(part) for part in others)
    training, *held = holdout.divide(files.labels, partial(split, train), *given)
    return Splits(image_spec(lambda row: files[row][0], training.members, classes), training, *held)
