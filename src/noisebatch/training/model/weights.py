"""Files of tensors, written whole and checked as they are read."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from noisebatch.errors import InputError
from noisebatch.formats.files import atomic_write

Weights = dict[str, Any]  # a `state_dict`
_DAMAGE = (OSError, RuntimeError, EOFError, ValueError, pickle.PickleError, zipfile.BadZipFile)


def save_tensors(content: Any, path: Path) -> None:
    with atomic_write(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch hides a full disk behind one
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise OSError(cause) from error


def load_tensors(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, and never reads them
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        content: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    except _DAMAGE as error:
        raise InputError(f"{path} is missing or damaged ({type(error).__name__})") from error
    return content
