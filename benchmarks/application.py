"""Runs the training application in this process, which saves its start-up on every call."""

import contextlib
import io
import sys
import tempfile
from pathlib import Path
from unittest import mock

from noisebatch import train
from noisebatch.run_folder import RunFolder, read_json


def run(*overrides, folder=None):
    """Train as `python -m noisebatch.train OVERRIDES` would, and return `summary.json`."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(folder or scratch)
        arguments = ["train", *overrides, "progress_bar=false", f"hydra.run.dir='{path}'"]
        with mock.patch.object(sys, "argv", arguments), contextlib.redirect_stdout(io.StringIO()):
            train.main()
        return read_json(RunFolder(path).summary)
