"""A text file, cut into windows of characters. The target is each next character."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from noisebatch.data.memory import MemorySplit
from noisebatch.data.spec import DataSpec
from noisebatch.data.splits import Holdout, Splits
from noisebatch.errors import InputError
from noisebatch.formats.files import open_text

MAX_BYTES = 2 << 30


def load(holdout: Holdout, path: str, context: int, encoding: str) -> Splits:
    codes = np.frombuffer(_read(Path(path), encoding).encode("utf-32-le"), np.uint32)
    # Windows share no character, so no held-out one is ever trained on.
    count = len(codes) // (context + 1)
    if count < 4:
        raise InputError(
            f"data.path: {path} has {len(codes)} characters, too few for data.context={context}"
        )
    present = np.zeros(int(codes.max()) + 1, bool)
    present[codes] = True
    alphabet = np.flatnonzero(present)
    id_of = (np.cumsum(present) - 1).astype(np.uint8 if len(alphabet) <= 256 else np.int32)
    windows = torch.from_numpy(id_of[codes[: count * (context + 1)]].reshape(count, -1))
    part = partial(MemorySplit, windows[:, :-1], windows[:, 1:])
    spec = DataSpec("text", [context], len(alphabet), [chr(code) for code in alphabet])
    train, val, test = holdout.divide(np.zeros(count, np.int64), part)
    reason = "each next character is predicted"
    return Splits(spec, train, val, test, reason, train.count_classes(spec))


def _read(path: Path, encoding: str) -> str:
    with open_text(path, encoding, "data.encoding") as file:
        too_long = (
            path.stat().st_size > MAX_BYTES or len(text := file.read(MAX_BYTES + 1)) > MAX_BYTES
        )
    if too_long:
        raise InputError(f"data.path: {path} is over the limit of {MAX_BYTES >> 30} GiB")
    return text
