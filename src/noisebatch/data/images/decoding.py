"""Image files of any size and mode in, uint8 pixels of one size out."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from noisebatch.data.images.pixels import Pixels
from noisebatch.data.streamed import PARCEL
from noisebatch.errors import InputError
from noisebatch.tensors.partition import Partition

ImageSource = str | Path | Image.Image
PARCEL_BYTES = 8 << 20
MOST_NAMED = 10


def decode(source: ImageSource, size: int, channels: int = 3) -> Pixels:
    """Upright, on white where transparent, scaled to cover a square and cropped to its centre."""
    if isinstance(source, Image.Image):
        return _pixels(source.copy(), size, channels)
    try:
        with Image.open(source) as image:
            if min(image.size) >= 4 * size:
                image.draft(None, (2 * size, 2 * size))  # a JPEG can skip most of its decoding
            return _pixels(image, size, channels)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {source}: {error}") from error


def _pixels(image: Image.Image, size: int, channels: int) -> Pixels:
    if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):
        raise InputError("32-bit values have no known range; convert the image to 8 or 16 bits")
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode != (mode := "RGB" if channels == 3 else "L"):
        image = image.convert(mode)
    if image.size != (size, size):
        image = ImageOps.fit(image, (size, size))
    return np.array(image).reshape(size, size, channels)


class ImageFiles:
    """Labelled image files, decoded when they are indexed."""

    def __init__(self, paths: Sequence[str], labels: Sequence[int], size: int) -> None:
        # Arrays, since forked workers would gradually copy a list of Python objects.
        self.paths, self.labels, self.size = np.array(paths), np.array(labels, np.int64), size

    @property
    def parcel(self) -> int:
        """How many a worker loads at a time."""
        return min(max(PARCEL_BYTES // (3 * self.size**2), 1), PARCEL)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Pixels, int]:
        return decode(str(self.paths[index]), self.size), int(self.labels[index])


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
    loader = DataLoader(_Parcels(files), None, sampler=parcels, num_workers=workers)
    with tqdm(total=len(files), desc="Reading images", unit="", leave=False, disable=None) as bar:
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
