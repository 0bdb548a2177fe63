"""Image files of any size and mode in, uint8 pixels of one size out."""

import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch.utils.data import DataLoader, Dataset

from noisebatch.data.images.levels import (
    Levels,
    is_deep,
    measure_levels,
    refuse_dim_colour,
    to_bytes,
)
from noisebatch.data.images.pixels import Pixels
from noisebatch.data.streamed import PARCEL
from noisebatch.data.workers import start_method
from noisebatch.errors import InputError
from noisebatch.formats.files import transient_bar
from noisebatch.tensors.partition import Partition

ImageSource = str | Path | Image.Image
PARCEL_BYTES = 8 << 20
MOST_NAMED = 10
LEVEL_SAMPLE = 200
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Decoder:
    """Makes an image upright, white where it is transparent, and a square of `size`.

    Attributes:
        fit: `squash` and `pad` keep the whole image, and `crop` keeps its centre.
    """

    size: int
    channels: int = 3
    fit: str = "squash"
    levels: Levels = field(default=None, hash=False)

    def __call__(self, source: ImageSource) -> Pixels:
        if isinstance(source, Image.Image):
            return self._pixels(source)
        with _opened(source) as image:
            if min(image.size) >= 4 * self.size:  # a JPEG can skip most of its decoding
                image.draft(None, (2 * self.size, 2 * self.size))
            return self._pixels(image)

    def _pixels(self, image: Image.Image) -> Pixels:
        if self.levels != "top_byte":
            refuse_dim_colour(image)
        image.load()  # which turns a TIFF, and drops its orientation
        turn = _turn(image)
        if is_deep(image):
            image = to_bytes(image, self.levels)
        if turn is not None:
            image = image.transpose(turn)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        if image.mode != (mode := "RGB" if self.channels == 3 else "L"):
            image = image.convert(mode)
        return np.array(self._square(image)).reshape(self.size, self.size, self.channels)

    def _square(self, image: Image.Image) -> Image.Image:
        square = (self.size, self.size)
        if image.size == square:
            return image
        if self.fit == "crop":
            return ImageOps.fit(image, square)
        if self.fit == "squash":
            return image.resize(square)
        width, height = (max(round(side * self.size / max(image.size)), 1) for side in image.size)
        return ImageOps.pad(image.resize((width, height)), square)


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Pillow's `exif_transpose` also writes the metadata back, and fails where that is odd."""
    with suppress(SyntaxError, ValueError, TypeError, struct.error):  # no viewer could turn it
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from error


def levels_of(paths: Sequence[str]) -> list[float] | None:
    """The range of a sample of the files, if they are deep."""

    def images() -> Iterator[Image.Image]:
        for path in paths[:: math.ceil(len(paths) / LEVEL_SAMPLE)]:
            with suppress(InputError), _opened(path) as image:  # `decode_all` names every fault
                image.load()
                yield image

    return measure_levels(images())


class ImageFiles:
    """Labelled image files, decoded when they are indexed."""

    def __init__(self, paths: Sequence[str], labels: Sequence[int], decode: Decoder) -> None:
        # Arrays, since forked workers would gradually copy a list of Python objects.
        self.paths, self.labels = np.array(paths), np.array(labels, np.int64)
        self.decode, self.size = decode, decode.size

    @property
    def parcel(self) -> int:
        """How many a worker loads at a time."""
        return min(max(PARCEL_BYTES // (3 * self.size**2), 1), PARCEL)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Pixels, int]:
        return self.decode(str(self.paths[index])), int(self.labels[index])


class Decoded(NamedTuple):
    """The pixels or, if they were not kept, their checksum."""

    pixels: Pixels
    checksum: int


class _Parcels(Dataset[tuple[Pixels, list[str]]]):
    """Faults are returned: raised in a worker, one would come back wrapped in a traceback."""

    def __init__(self, files: ImageFiles) -> None:
        self.files = files

    def __getitem__(self, rows: slice) -> tuple[Pixels, list[str]]:
        files, faults = self.files, []
        pixels = np.zeros((rows.stop - rows.start, files.size, files.size, 3), np.uint8)
        for row in range(rows.start, rows.stop):
            try:
                pixels[row - rows.start] = files[row][0]
            except InputError as error:
                faults.append(str(error))
        return pixels, faults


def decode_all(files: ImageFiles, keep: bool, workers: int) -> Decoded:
    """Decode every file, on every core if there are workers. Pixels are returned if `keep`."""
    pixels = np.empty((len(files) if keep else 0, files.size, files.size, 3), np.uint8)
    parcels, checksum, faults = list(Partition(len(files), files.parcel)), 0, []
    workers = min(max(workers, torch.get_num_threads()), len(parcels)) if workers else 0
    workers = workers if workers > 1 else 0  # one worker would only add to the main process's work
    loader = DataLoader(
        _Parcels(files),
        None,
        sampler=parcels,
        num_workers=workers,
        multiprocessing_context=start_method(workers),
    )
    with transient_bar("Reading images", total=len(files), unit="") as bar:
        for rows, (parcel, found) in zip(parcels, loader, strict=True):
            faults += found
            if keep:
                pixels[rows] = parcel.numpy()
            else:
                checksum = zlib.crc32(parcel.numpy(), checksum)
            bar.update(len(parcel))
    if faults:
        more = f"; and {len(faults) - MOST_NAMED:,} more" if len(faults) > MOST_NAMED else ""
        raise InputError("; ".join(faults[:MOST_NAMED]) + more)
    return Decoded(pixels, checksum)
