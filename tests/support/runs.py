"""Settings of small runs, and what a run leaves behind."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path

import torch

SMALL = "model=mlp model.widths=[16]"
_OWN = "default_lr=usual model=custom model._target_=own.Net data=custom"  # and so with no pilots
PLANE = f"{_OWN} data._target_=own.Plane"
BLOBS = f"{_OWN} data._target_=own.blobs +model.outputs=3"


@dataclass
class Outcome:
    folder: Path
    status: int = 0
    stdout: str = ""
    stderr: str = ""

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def rows(self):
        with (self.folder / "metrics.csv").open() as file:
            rows = list(csv.DictReader(file))
        return [{key: float(value) for key, value in row.items() if value} for row in rows]

    def column(self, name):
        return [row[name] for row in self.rows if name in row]

    @property
    def weights(self):
        return torch.load(self.folder / "model.pt", weights_only=True)

    def assert_same_run_as(self, other):
        def timeless(rows):
            return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]

        assert timeless(self.rows) == timeless(other.rows)
        torch.testing.assert_close(self.weights, other.weights, rtol=0, atol=0)
        for key in ("status", "test_loss", "val_loss", "noise_scale", "grad_evals"):
            assert self.summary[key] == other.summary[key]
