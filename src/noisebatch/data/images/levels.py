"""Images of more than 8 bits a pixel, and which of their values become black and white."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

from noisebatch.errors import InputError

# The values of black and white; `top_byte` for the file's upper 8 bits; None if they are unknown.
Levels = list[float] | str | None
FULL_RANGE = (0.0, 65536.0)
DIM = 1 << 12  # over the full range, an image that stays below this is all but black
SAMPLE_PIXELS, OUTLIERS = 10_000, 0.0005
_SIGNED, _WHITE_IS_ZERO = (2,), 0


def _tag(image: Image.Image, number: int) -> Any:
    return getattr(image, "tag_v2", {}).get(number)


def is_deep(image: Image.Image) -> bool:
    """Whether the pixels are not plain bytes. Pillow would clip them, or misread their sign."""
    return image.mode[0] in "IF" or _tag(image, SAMPLEFORMAT) == _SIGNED


def _values(image: Image.Image) -> NDArray[Any]:
    """The pixels, rising with brightness. Pillow leaves these three cases as they are stored."""
    values = np.asarray(image)
    if image.mode == "L":
        return values.view(np.int8)
    if image.mode == "I" and image.format == "TIFF" and _tag(image, SAMPLEFORMAT) != _SIGNED:
        return values.view(np.uint32)
    if _tag(image, PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
        return -values if image.mode == "F" else (1 << _tag(image, BITSPERSAMPLE)[0]) - 1 - values
    return values


def _opaque(image: Image.Image) -> NDArray[np.bool_]:
    return np.asarray(np.asarray(image) != image.info.get("transparency", math.nan))


def measure_levels(images: Iterable[Image.Image]) -> list[float] | None:
    """One range for all the images, less a few outliers. None unless they are all deep."""
    samples, lowest, highest = [], math.inf, -math.inf
    for image in images:
        if not is_deep(image):
            return None
        values = _values(image)
        if (values := values[_opaque(image) & np.isfinite(values)]).size:
            samples.append(values[:: math.ceil(values.size / SAMPLE_PIXELS)].astype(float))
            lowest, highest = min(lowest, float(values.min())), max(highest, float(values.max()))
    if lowest >= highest:
        return None
    black, white = np.quantile(np.concatenate(samples), [OUTLIERS, 1 - OUTLIERS]).tolist()
    return [black, white] if black < white else [lowest, highest]


def to_bytes(image: Image.Image, levels: Levels) -> Image.Image:
    """A deep image in 8 bits, and white where it is transparent."""
    wide = image.mode == "F" or (image.mode == "I" and image.format == "TIFF")
    if not isinstance(levels, list) and wide:
        raise InputError("signed and 32-bit values have no known range; set data.levels")
    if levels == "top_byte":
        stored = np.asarray(image)
        return image if image.mode == "L" else Image.fromarray((stored >> 8).astype(np.uint8))
    values, opaque = _values(image), _opaque(image)
    if not np.isfinite(values).all():
        raise InputError("a pixel is not a finite number")
    black, white = (-128.0, 128.0) if image.mode == "L" else FULL_RANGE
    if isinstance(levels, list):
        black, white = levels
    elif image.mode != "L" and 0 < (peak := values.max(initial=0, where=opaque)) < DIM:
        raise InputError(
            f"its 16-bit values reach only {peak}, and the training images give no range for "
            "them; convert it to 8 bits, or train with data.levels=[BLACK,WHITE]"
        )
    scaled = (values.astype(float) - black) * (256 / (white - black))
    return Image.fromarray(np.where(opaque, scaled.clip(0, 255), 255).astype(np.uint8))


def refuse_dim_colour(image: Image.Image) -> None:
    """Of 16-bit colour, Pillow reads only the top byte. Only an unloaded file still tells."""
    stored = str(getattr(image, "tile", ""))
    if any(f";16{order}" in stored for order in "BLN") and not is_deep(image):
        peak = np.asarray(image)[..., :3].max()
        if peak < DIM >> 8:
            raise InputError(
                f"it is 16-bit colour, of which Pillow reads only the top 8 bits, and those reach "
                f"only {peak}; convert it to 8 bits"
            )
