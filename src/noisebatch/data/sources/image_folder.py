"""A folder of class folders, with or without `train/`, `val/` and `test/` above them."""

import os
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import PIL

from noisebatch.data.images import decoding
from noisebatch.data.images import levels as deep_images
from noisebatch.data.images.cache import cached
from noisebatch.data.images.decoding import Decoded, Decoder, ImageFiles, decode_all, levels_of
from noisebatch.data.images.layout import Folder, scan, split_folders
from noisebatch.data.images.levels import Levels
from noisebatch.data.images.pixels import image_spec, image_splits
from noisebatch.data.order import Ids
from noisebatch.data.splits import Holdout, Splits
from noisebatch.data.streamed import StreamedSplit
from noisebatch.errors import InputError, some_of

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
    *,
    layout: str = "auto",
    ignore: Sequence[str] = (),
    fit: str = "squash",
    levels: Levels = None,
) -> Splits:
    if absent := [each for each in ignore if not os.path.lexists(Path(path, each))]:
        raise InputError(f"data.ignore: {path} has no {absent[0]}")
    folders = split_folders(scan(Path(path), ignore), layout)
    classes = list(folders[0].folders)
    if len(classes) < 2:
        raise InputError(
            f"data.path: {folders[0].path} must hold a folder of images for each of at least two "
            f"classes; found {some_of(classes)}"
        )
    listings = [_listing(folder, classes) if folder else () for folder in folders]
    paths, labels, *_ = zip(*listings[0], strict=True)
    training = holdout.deal(np.array(labels), bool(listings[1]), bool(listings[2]))[0]
    decoder = Decoder(image_size, 3, fit, levels or levels_of([paths[i] for i in training]))
    fits = sum(map(len, listings)) * image_size**2 * 3 <= memory_gb * 1e9
    parts = [
        _read(str(folder.path), listing, decoder, fits, workers, cache) if folder else None
        for folder, listing in zip(folders, listings, strict=True)
    ]
    splits = (_in_memory if fits else partial(_streamed, workers=workers))(parts, classes, holdout)
    given = [f"{folder.path.name}/" for folder in folders if folder]
    return replace(
        splits,
        spec=replace(splits.spec, fit=fit, levels=decoder.levels),
        reason=f"there is a folder for each class in {', '.join(given)}",
        counts=np.bincount(np.array(labels)[training], minlength=len(classes)).tolist(),
    )


def _listing(folder: Folder, classes: list[str]) -> Listing:
    if unknown := [inner.path for name, inner in folder.folders.items() if name not in classes]:
        raise InputError(f"data.path: {unknown[0]} is not a class of the training folder")
    try:
        return tuple(
            (entry.path, label, (status := entry.stat()).st_size, status.st_mtime_ns)
            for label, name in enumerate(classes)
            if name in folder.folders
            for entry in folder.folders[name].images()
        )
    except OSError as error:
        raise InputError(f"cannot read the image {error.filename}: {error.strerror}") from error


@lru_cache(maxsize=3)  # a sweep's jobs share one decode
def _read(
    folder: str, listing: Listing, decoder: Decoder, keep: bool, workers: int, cache: str | None
) -> Part:
    """Decode every image, so that a corrupt one is found before training starts."""
    files = ImageFiles([row[0] for row in listing], [row[1] for row in listing], decoder)
    decode = partial(decode_all, files, keep, workers)
    if cache is None or (len(listing) < FEW_FILES and sum(row[2] for row in listing) < FEW_BYTES):
        return files, decode()
    code = [Path(str(module.__file__)).read_bytes() for module in (decoding, deep_images)]
    version = (listing, decoder, keep, PIL.__version__, code)
    return files, cached(Path(cache).expanduser() / "images", (folder, files.size), version, decode)


def _in_memory(parts: list[Part | None], classes: list[str], holdout: Holdout) -> Splits:
    train, val, test = (part and (part[1].pixels, part[0].labels) for part in parts)
    assert train is not None
    return image_splits(train, val, test, classes, holdout)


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
    training, val, test = holdout.divide(files.labels, partial(split, train), *given)
    spec = image_spec(lambda row: files[row][0], training.members, classes)
    return Splits(spec, training, val, test)
