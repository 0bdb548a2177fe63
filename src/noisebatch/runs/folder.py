"""The files of one run. Free of torch, so that reports can read them quickly."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from noisebatch.errors import InputError
from noisebatch.formats.files import atomic_write, read_json
from noisebatch.formats.migrations import (
    FORMAT,
    current_settings,
    current_spec,
    fingerprints_in,
    settings_as_trained,
)

_LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under the dotted keys that the command line uses."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.overrides = path / ".hydra/config.yaml", path / ".hydra/overrides.yaml"
        self.metrics, self.events = path / "metrics.csv", path / "events.out.tfevents.noisebatch"
        self.summary, self.data_spec = path / "summary.json", path / "data.json"
        self.checkpoint, self.weights = path / "checkpoints/last.ckpt", path / "model.pt"

    @property
    def resume_command(self) -> str:
        """Quoted for Hydra and for the shell, where the path needs it."""
        path = str(self.path)
        plain = shlex.quote(path) == path and not set(path) & set("=,")
        argument = f"resume={path}" if plain else shlex.quote(f'resume="{path}"')
        return f"python -m noisebatch.train {argument}"

    @contextmanager
    def claimed(self, new: bool) -> Iterator[None]:
        """Keep other processes out. A `new` run is refused a folder that holds another."""
        lock = FileLock(self.path / ".lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"{self.path} is in use by a run that is still going") from None
        try:
            files = (self.config, self.metrics, self.summary, self.checkpoint, self.weights)
            if new and any(path.exists() for path in files):
                advice = "resume it, or " if self.checkpoint.exists() else ""
                raise InputError(
                    f"{self.path} already holds a run; {advice}choose another hydra.run.dir"
                )
            yield
        finally:
            lock.release()
            (self.path / ".lock").unlink(missing_ok=True)

    def read_config(self) -> dict[str, Any]:
        if not self.config.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no .hydra/config.yaml")
        try:
            config: dict[str, Any] = yaml.load(self.config.read_bytes(), _LOADER)
        except yaml.YAMLError as error:
            raise InputError(f"cannot read {self.config}: {error}") from error
        if not isinstance(config, dict):
            raise InputError(f"cannot read {self.config}: it holds no settings")
        return current_settings(config, self.config)

    def read_training_config(self) -> dict[str, Any]:
        config = self.read_config()
        if "controller" not in config:
            raise InputError(
                f"{self.path} is not a run of noisebatch.train. One of noisebatch.solve is not "
                "resumed or loaded: its model is coefficients.npz"
            )
        return config

    def read_config_to_resume(self) -> dict[str, Any]:
        return settings_as_trained(self.read_training_config(), read_json(self.data_spec))

    def read_spec(self) -> dict[str, Any]:
        """The fields of the run's `DataSpec`."""
        return current_spec(read_json(self.data_spec), self.data_spec)

    def read_fingerprints(self) -> list[str]:
        """What tells the run's data from other data."""
        stored = read_json(self.data_spec) if self.data_spec.exists() else {}
        return list(stored.get("fingerprints", {}).values()) or fingerprints_in(self.checkpoint)

    def weights_file(self, which: str | None) -> Path:
        """The `best` or the `last` weights. `model.pt` is one, and the other has its own file."""
        best, last = map(self.weights.with_stem, ("best", "last"))
        if which == "best" and not (best.exists() or last.exists()):
            raise InputError(f"{self.path} has no best weights, since it kept none by validation")
        own = {"best": best, "last": last}.get(str(which), self.weights)
        return own if own.exists() else self.weights

    def write_config(self, config: dict[str, Any], overrides: list[str]) -> None:
        stored = {"format": FORMAT} | config
        for path, content in ((self.overrides, overrides), (self.config, stored)):
            with atomic_write(path) as file:
                yaml.safe_dump(content, file, encoding="utf-8", allow_unicode=True, sort_keys=False)
