"""CIFAR-10 and Fashion-MNIST, through torchvision."""

import pickle
import socket
import tarfile
import tempfile
import zlib
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
from torchvision.datasets import CIFAR10, FashionMNIST
from torchvision.datasets.utils import extract_archive

from noisebatch.data.images.pixels import Labelled, image_splits
from noisebatch.data.splits import Holdout, Splits
from noisebatch.errors import InputError

DOWNLOAD_TIMEOUT = 30
_FAILURES = (
    *(OSError, RuntimeError, EOFError, AssertionError, ValueError, TypeError, KeyError),
    *(pickle.PickleError, tarfile.TarError, zlib.error, HTTPException),
)


def cifar10(holdout: Holdout, path: str | None, cache: str) -> Splits:
    return _load(CIFAR10, CIFAR10.base_folder, [CIFAR10.filename], holdout, path, cache)


def fashion_mnist(holdout: Holdout, path: str | None, cache: str) -> Splits:
    archives = [name for name, _ in FashionMNIST.resources]
    return _load(FashionMNIST, "FashionMNIST/raw", archives, holdout, path, cache)


def _load(
    kind: Any, folder: str, archives: list[str], holdout: Holdout, path: str | None, cache: str
) -> Splits:
    """`path` may hold torchvision's `folder`, be that folder, or hold the original archives."""
    if path is None:
        return _download(kind, holdout, Path(cache).expanduser())
    source = Path(path)
    try:
        if (source / folder).is_dir():
            return _read(kind, holdout, source, download=False)
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch)
            (root / folder).parent.mkdir(exist_ok=True)
            if all((source / name).is_file() for name in archives):
                (root / folder).mkdir()
                for name in archives:  # a tar file brings the folder along
                    extract_archive(source / name, root if ".tar" in name else root / folder)
            else:
                (root / folder).symlink_to(source.resolve())
            return _read(kind, holdout, root, download=False)
    except InputError:
        raise
    except _FAILURES as error:
        raise InputError(
            f"data.path: {path} holds no intact {kind.__name__}; expected {folder}/ or "
            f"{', '.join(archives)}. Leave data.path out to download it"
        ) from error


def _download(kind: Any, holdout: Holdout, cache: Path) -> Splits:
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT)  # torchvision sets none, and would wait for ever
    try:
        return _read(kind, holdout, cache, download=True)
    except InputError:
        raise
    except _FAILURES as error:
        raise InputError(
            f"could not download {kind.__name__} to {cache} ({error}); "
            "set data.path to a copy on disk"
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)


def _read(kind: Any, holdout: Holdout, root: Path, download: bool) -> Splits:
    train, test = (kind(root, train=part, download=download) for part in (True, False))
    return image_splits(_labelled(train), None, _labelled(test), list(train.classes), holdout)


def _labelled(dataset: Any) -> Labelled:
    pixels = np.asarray(dataset.data)
    pixels = np.ascontiguousarray(pixels.reshape(*pixels.shape[:3], -1))
    return pixels, np.asarray(dataset.targets).astype(np.int64)
