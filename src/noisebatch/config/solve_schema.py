"""The type and range of each setting of `noisebatch.solve`. The values are in `conf/`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import MISSING, DictConfig, OmegaConf

from noisebatch.config.build import Settings
from noisebatch.config.check import check_node
from noisebatch.config.schema import TASKS, between, one_of, positive
from noisebatch.config.store import store_schemas
from noisebatch.errors import InputError

SOLVERS = ("auto", "newton", "saga", "svrg", "katyusha", "sgd", "gd", "fista")


@dataclass
class Files:
    path: str = MISSING
    test_path: str | None = MISSING
    task: str = one_of(*TASKS)


@dataclass
class Model:
    bias: bool = MISSING


@dataclass
class Penalty:
    l2: float | None = between(0, 1e100)
    l1: float | None = between(0, 1e100)


@dataclass
class Solve:
    data: Files = field(default_factory=Files)
    model: Model = field(default_factory=Model)
    penalty: Penalty = field(default_factory=Penalty)
    solver: str = one_of(*SOLVERS)
    tol: float = positive()
    max_iter: int = positive()
    seed: int = between(0, 2**32 - 1)
    progress_bar: bool = MISSING


def register() -> None:
    store_schemas([Solve])


def checked_settings(config: DictConfig) -> Settings:
    """The config as plain data, with its paths made absolute."""
    check_node(config, "")
    settings: Any = OmegaConf.to_container(config, resolve=True)
    for key in ("path", "test_path"):
        if settings["data"][key] is not None:
            path = Path(settings["data"][key]).expanduser().absolute()
            if not path.is_file():
                raise InputError(f"data.{key}: {path} is not a file")
            settings["data"][key] = str(path)
    return dict(settings)
