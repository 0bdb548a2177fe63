"""Images: kept as uint8, then augmented and normalised a batch at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from noisebatch.data.memory import MemorySplit
from noisebatch.data.order import Ids
from noisebatch.data.spec import DataSpec
from noisebatch.data.splits import Holdout, Splits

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
        top, left = torch.from_numpy(shifts[:, own])
        rows, columns = top + torch.arange(height), left + torch.arange(width)
        if self.flip:
            mirrored = torch.from_numpy(generator.random((whole, 1))[own] < 0.5)
            columns = torch.where(mirrored, columns.flip(1), columns)
        padded = functional.pad(pixels, (0, 0, *[self.crop] * 4))
        rows = rows + torch.arange(count)[:, None] * padded.shape[1]
        sources = rows[:, :, None] * padded.shape[2] + columns[:, None, :]
        return padded.view(-1, channels).index_select(0, sources.flatten()).view(pixels.shape)


def normalize(pixels: Tensor, spec: DataSpec, dtype: torch.dtype) -> Tensor:
    """Values of 0 to 255, shaped (N, H, W, C) → standardised (N, C, H, W), channels last."""
    assert spec.mean is not None and spec.std is not None
    # Repeated along a row of pixels, since a loop over three channels would not be vectorised.
    mean, std = torch.tensor([spec.mean, spec.std], device="cpu").repeat(1, pixels.shape[2]) * 255
    rows = pixels.flatten(2).to(torch.promote_types(dtype, torch.float32), copy=True)
    rows.sub_(mean.to(rows, non_blocking=True)).div_(std.to(rows, non_blocking=True))
    return rows.view(pixels.shape).permute(0, 3, 1, 2).to(dtype)
