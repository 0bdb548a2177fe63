"""Images: kept as uint8, then augmented and normalised a batch at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from noisebatch.data.memory import MemorySplit
from noisebatch.data.order import Ids
from noisebatch.data.spec import DataSpec
from noisebatch.data.splits import Holdout, Splits
from noisebatch.tensors.transfer import upload

Pixels = NDArray[np.uint8]  # (examples, height, width, channels)
Labelled = tuple[Pixels, Ids]
SAMPLE_IMAGES, SAMPLE_PIXELS = 5000, 50_000_000  # the most that the statistics are taken from


def image_spec(image_at: Callable[[int], Pixels], training: Ids, classes: list[str]) -> DataSpec:
    height, width, channels = image_at(training[0]).shape
    wanted = min(SAMPLE_IMAGES, SAMPLE_PIXELS // (height * width) + 1)
    levels, counts = np.arange(256) / 255, np.zeros((channels, 256))
    for image in map(image_at, training[:: math.ceil(len(training) / wanted)]):
        counts += [np.bincount(image[..., c].ravel(), minlength=256) for c in range(channels)]
    means = [float(np.average(levels, weights=count)) for count in counts]
    stds = [
        float(np.sqrt(np.average((levels - mean) ** 2, weights=count)))
        for mean, count in zip(means, counts, strict=True)
    ]
    stds = [std if std > 1e-6 else 1.0 for std in stds]
    return DataSpec("image", [channels, height, width], len(classes), classes, means, stds)


def image_splits(
    train: Labelled, val: Labelled | None, test: Labelled | None, classes: list[str], hold: Holdout
) -> Splits:
    """Splits in memory. Validation and test data that is not given is held out from `train`."""

    def split(source: Labelled, members: Ids | None = None) -> MemorySplit:
        return MemorySplit(torch.from_numpy(source[0]), torch.from_numpy(source[1]), members)

    given = (split(source) if source else None for source in (val, test))
    training, *held = hold.divide(train[1], partial(split, train), *given)
    spec = image_spec(train[0].__getitem__, training.members.numpy(), classes)
    reason, counts = "the images are labelled", training.count_classes(spec)
    return Splits(spec, training, held[0], held[1], reason, counts)


@dataclass(frozen=True)
class Augmentation:
    """A random shift of up to `crop` pixels, filled with black, and a random mirror image."""

    crop: int = 0
    flip: bool = False

    def __call__(self, pixels: Tensor, key: tuple[int, ...], whole: int, own: slice) -> Tensor:
        """`pixels` are the rows `own` of a batch of `whole` examples."""
        if not (self.crop or self.flip):
            return pixels
        count, height, width, channels = pixels.shape
        generator = np.random.default_rng(key)
        shifts = generator.integers(2 * self.crop + 1, size=(2, whole, 1))
        mirrored = generator.random((whole, 1)) < 0.5 * self.flip
        rows, columns = shifts[0, own] + np.arange(height), shifts[1, own] + np.arange(width)
        columns = np.where(mirrored[own], columns[:, ::-1], columns)
        padded = functional.pad(pixels, (0, 0, *[self.crop] * 4))
        rows = (rows + np.arange(count)[:, None] * padded.shape[1]) * padded.shape[2]
        places = upload(torch.from_numpy(np.hstack([rows, columns])), pixels.device)
        sources = places[:, :height, None] + places[:, None, height:]
        return padded.view(-1, channels).index_select(0, sources.flatten()).view(pixels.shape)


def normalize(pixels: Tensor, spec: DataSpec, dtype: torch.dtype) -> Tensor:
    """Values of 0 to 255, shaped (N, H, W, C) → standardised (N, C, H, W), channels last."""
    assert spec.mean is not None and spec.std is not None
    rows = pixels.flatten(2).to(torch.promote_types(dtype, torch.float32), copy=True)
    mean, std = _in_levels(
        tuple(spec.mean), tuple(spec.std), pixels.shape[2], rows.dtype, rows.device
    )
    rows.sub_(mean).div_(std)
    return rows.view(pixels.shape).permute(0, 3, 1, 2).to(dtype)


@lru_cache(maxsize=8)
def _in_levels(
    mean: tuple[float, ...],
    std: tuple[float, ...],
    width: int,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, ...]:
    """Repeated along a row of pixels, since a loop over three channels would not be vectorised."""
    both = torch.tensor([mean, std], device="cpu").repeat(1, width) * 255
    return both.to(device, dtype).unbind()
