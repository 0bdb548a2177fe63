"""Image files of any size and mode in, uint8 pixels of one size out."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from noisebatch.data.images import Pixels
from noisebatch.errors import InputError

ImageSource = str | Path | Image.Image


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

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Pixels, int]:
        return decode(str(self.paths[index]), self.size), int(self.labels[index])
