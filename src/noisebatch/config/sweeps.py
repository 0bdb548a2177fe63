"""Keeps a sweep from overwriting the record of an earlier one."""

import itertools
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from noisebatch.config.command_line import fail
from noisebatch.errors import InputError
from noisebatch.runs.folder import RunFolder


class KeepEarlierSweep(Callback):
    """Hydra writes `multirun.yaml` before any job can find that its folder is taken."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        record = Path(config.hydra.sweep.dir, "multirun.yaml")
        if not record.exists():
            return
        sweep: Any = OmegaConf.to_container(config.hydra.sweep)
        taken = any(RunFolder(job).config.exists() for job in record.parent.glob("[0-9]*"))
        if taken and sweep["subdir"] == "${hydra.job.num}":
            # Hydra would make a mere warning of an exception.
            fail(InputError(f"{record.parent} already holds a sweep; set another hydra.sweep.dir"))
        names = (record.with_suffix(f".{number}.yaml") for number in itertools.count(1))
        record.rename(next(name for name in names if not name.exists()))
