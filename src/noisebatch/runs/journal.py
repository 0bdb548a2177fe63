"""`metrics.csv` and the TensorBoard events: two files that only grow.

A checkpoint stores their lengths, and a resume cuts them back to those, so no row is lost or
doubled. Lightning's loggers can do neither.
"""

import csv
import io
import math
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import summary_v2 as hp
from tensorboard.summary.writer.record_writer import RecordWriter

from noisebatch.errors import InputError
from noisebatch.formats.files import writing
from noisebatch.runs.folder import RunFolder, flatten

BY_EXAMPLES = "by_examples/"
COUNTERS = ("step", "samples", "grad_evals", "seconds")
COMPARED = ("val_", "train_objective")
NOT_COMPARED = ("_target_", "checkpoint.every_steps", "progress_bar", "data.cache", "working_dir")


class Journal:
    def __init__(
        self,
        folder: RunFolder,
        columns: Sequence[str],
        settings: dict[str, Any],
        lengths: Sequence[int] = (0, 0),
    ) -> None:
        self._folder, self._columns = folder, columns
        paths = (folder.metrics, folder.events)
        if lengths[0] and (not paths[0].exists() or paths[0].stat().st_size < lengths[0]):
            raise InputError(f"{paths[0]} has lost rows that the checkpoint counts on")
        self._table, self._events = self._files = [path.open("ab") for path in paths]
        for file, length in zip(self._files, lengths, strict=True):
            file.seek(file.truncate(length if file.tell() >= length else 0))
        self._records = RecordWriter(self._events)
        if not self._table.tell():
            self._write_line(columns)
        if not self._events.tell():
            self._write_event(file_version="brain.Event:2")
            self._declare(settings, "/".join(folder.path.parts[-2:]))

    def write(self, row: Mapping[str, float]) -> None:
        known = {name: value for name, value in row.items() if not math.isnan(value)}
        finite = {name: value for name, value in known.items() if math.isfinite(value)}
        with writing(self._folder.path):
            self._write_line([known.get(column, "") for column in self._columns])
            self._write_scalars(finite, "", row["step"], skip=("step",))
            self._write_scalars(finite, BY_EXAMPLES, row["samples"], skip=COUNTERS)
            self._events.flush()

    def sync(self) -> list[int]:
        """Put everything on disk, and give the files' lengths."""
        with writing(self._folder.path):
            for file in self._files:
                file.flush()
                os.fsync(file.fileno())
        return [file.tell() for file in self._files]

    def close(self) -> None:
        with writing(self._folder.path), self._table:
            self._events.close()

    def _declare(self, settings: dict[str, Any], name: str) -> None:
        """Fill TensorBoard's HParams tab, which shows each run's last validation figures."""
        values = {
            key.removesuffix(".name"): str(value) if isinstance(value, list) else value
            for key, value in flatten(settings).items()
            if value is not None and not key.endswith(NOT_COMPARED)
        }
        columns = [hp.HParam(key) for key in values]
        metrics = [hp.Metric(each) for each in self._columns if each.startswith(COMPARED)]
        # TensorBoard takes its columns from one run, so a run with nothing to compare names none.
        if "val_loss" in self._columns:
            self._write_event(summary=hp.hparams_config_pb(columns, metrics))
        self._write_event(summary=hp.hparams_pb(values, trial_id=name))

    def _write_line(self, cells: Sequence[object]) -> None:
        line = io.StringIO()
        csv.writer(line, lineterminator="\n").writerow(cells)
        self._table.write(line.getvalue().encode())
        self._table.flush()

    def _write_scalars(
        self, row: Mapping[str, float], prefix: str, step: float, skip: Sequence[str]
    ) -> None:
        values = [
            Summary.Value(tag=prefix + name, simple_value=value)
            for name, value in row.items()
            if name not in skip
        ]
        self._write_event(step=int(step), summary=Summary(value=values))

    def _write_event(self, **content: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **content).SerializeToString())
