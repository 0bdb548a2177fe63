"""Runs the training application in this process, which saves its start-up on every call."""

import contextlib
import io
import sys
import tempfile
from pathlib import Path
from unittest import mock

from noisebatch import train
from noisebatch.data.sources import downloads, image_folder
from noisebatch.data.splits import Holdout
from noisebatch.formats.files import read_json
from noisebatch.runs.folder import RunFolder


def run(*overrides, folder=None):
    """Train as `python -m noisebatch.train OVERRIDES` would, and return `summary.json`."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(folder or scratch)
        common = ["progress_bar=false", "evaluation.examples=all", f"hydra.run.dir='{path}'"]
        arguments = ["train", *common, *overrides]
        with mock.patch.object(sys, "argv", arguments), contextlib.redirect_stdout(io.StringIO()):
            train.main()
        return read_json(RunFolder(path).summary)


def cifar10_settings(path):
    """CIFAR-10 from an image folder or, if there is none, from its download."""
    return ["data=image_folder", f"data.path='{path}'"] if path else ["data=cifar10"]


def cifar10(path):
    if path:
        return image_folder.load(Holdout(), path, image_size=32, memory_gb=4, workers=2)
    return downloads.cifar10(Holdout(), None, "~/.cache/noisebatch")
