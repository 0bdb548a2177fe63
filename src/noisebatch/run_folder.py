"""The files of one run. Free of torch, so that reports can read them quickly."""

import json
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import yaml
from filelock import FileLock, Timeout

from noisebatch.errors import InputError

FORMAT = 1


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """The error of a full disk names no file."""
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot write {path}: {error}") from error


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` only once it is whole and on disk."""
    partial = path.with_name(path.name + ".partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"cannot read {path}: it does not hold a JSON object")
    if content.get("format", FORMAT) > FORMAT:
        raise InputError(f"{path} was written by a newer noisebatch; upgrade to read it")
    return content


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under the dotted keys that the command line uses."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / ".hydra" / "config.yaml"

    @property
    def overrides(self) -> Path:
        return self.path / ".hydra" / "overrides.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def events(self) -> Path:
        return self.path / "events.out.tfevents.noisebatch"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def weights(self) -> Path:
        return self.path / "model.pt"

    @property
    def data_spec(self) -> Path:
        return self.path / "data.json"

    @property
    def files(self) -> list[Path]:
        return [self.config, self.metrics, self.summary, self.checkpoint, self.weights]

    @property
    def resume_command(self) -> str:
        """Quoted for Hydra and for the shell, where the path needs it."""
        path = str(self.path)
        plain = path.isascii() and shlex.quote(path) == path and not set(path) & set("=,")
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
            if new and any(path.exists() for path in self.files):
                advice = "resume it, or " * self.checkpoint.exists()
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
            config: dict[str, Any] = yaml.load(self.config.read_bytes(), yaml.CSafeLoader)
        except yaml.YAMLError as error:
            raise InputError(f"cannot read {self.config}: {error}") from error
        if not isinstance(config, dict):
            raise InputError(f"cannot read {self.config}: it holds no settings")
        return config

    def read_training_config(self) -> dict[str, Any]:
        config = self.read_config()
        if "controller" not in config:
            raise InputError(
                f"{self.path} is not a run of noisebatch.train. One of noisebatch.solve is not "
                "resumed or loaded: its model is coefficients.npz"
            )
        return config

    def write_config(self, config: dict[str, Any], overrides: list[str]) -> None:
        for path, content in ((self.overrides, overrides), (self.config, config)):
            with atomic_write(path) as file:
                yaml.safe_dump(content, file, encoding="utf-8", allow_unicode=True, sort_keys=False)
