"""Find run folders and read them, including those of runs that were killed."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from noisebatch.errors import InputError
from noisebatch.formats.files import read_json
from noisebatch.runs.folder import RunFolder

Floats = NDArray[np.float64]
STATUSES = ("finished", "interrupted", "diverged")


@dataclass(frozen=True, eq=False)
class Run:
    path: Path
    config: dict[str, Any]
    summary: dict[str, Any]
    history: dict[str, Floats]
    status: str
    metric: str | None
    data: str

    @property
    def finished(self) -> bool:
        return self.status == "finished"

    def column(self, name: str) -> Floats:
        """One value per step; NaN where this run did not measure it."""
        if name in self.history:
            return self.history[name]
        return np.full(len(self.history.get("step", ())), np.nan)


def find_runs(roots: Iterable[Path]) -> list[Path]:
    """Every run folder at or below the roots, once each."""
    found: set[Path] = set()
    for root in roots:
        if not root.is_dir():
            raise InputError(f"{root} is not a folder")
        folders = (RunFolder(file.parent) for file in root.rglob("metrics.csv"))
        runs = {folder.path.resolve() for folder in folders if folder.config.is_file()}
        if not runs:
            raise InputError(f"no runs in {root}: a run has .hydra/config.yaml and metrics.csv")
        found |= runs
    return sorted(found)


def read_run(path: Path) -> Run:
    folder = RunFolder(path)
    config = folder.read_config()
    summary = read_json(folder.summary) if folder.summary.exists() else {}
    status = summary.get("status", "interrupted")
    if status not in STATUSES:
        raise InputError(f"cannot read {folder.summary}: unknown status {status!r}")
    history = _read_history(folder.metrics)
    metric = summary.get("metric") or _metric_among(history)
    return Run(path, config, summary, history, status, metric, _data_of(folder, config, summary))


def _data_of(folder: RunFolder, config: dict[str, Any], summary: dict[str, Any]) -> str:
    """A short code that differs between runs on different data."""
    prints = " ".join(folder.read_fingerprints()) + summary.get("data_checksum", "")
    if prints and "checksum" not in prints:  # a user's own Dataset, which may read relative paths
        prints += config.get("working_dir") or ""
    return f"{zlib.crc32(prints.encode(errors='replace')):08x}" if prints else "unknown"


def _read_history(path: Path) -> dict[str, Floats]:
    content = path.read_bytes()
    # A line cut off by a kill can still parse, to wrong numbers, so only whole lines count.
    whole_lines = content[: content.rfind(b"\n") + 1]
    if not whole_lines:
        return {}
    try:
        frame = pd.read_csv(BytesIO(whole_lines), dtype=float)
    except ValueError as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if "step" not in frame:
        raise InputError(f"cannot read {path}: it has no step column")
    return {name: frame[name].to_numpy() for name in frame.columns}


def _metric_among(columns: Iterable[str]) -> str | None:
    held_out = (name.removeprefix("val_") for name in columns if name.startswith("val_"))
    return next((name for name in held_out if name != "loss"), None)
