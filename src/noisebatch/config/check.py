"""Checks that Hydra's types leave out: unknown keys, ranges, paths."""

import difflib
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from math import inf
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, ListConfig, OmegaConf

from noisebatch.config.build import Settings, built_in_target, factory
from noisebatch.config.store import TakesArguments
from noisebatch.errors import InputError

FREE_ON_RESUME = ("device.chunk_size", "device.threads", "progress_bar")


def checked_settings(config: DictConfig) -> Settings:
    """The config as plain data, with its paths made absolute."""
    check_node(config, "")
    settings = cast(Settings, OmegaConf.to_container(config, resolve=True))
    data = settings["data"]
    for key in ("path",) if data.get("name") == "custom" else ("path", "val_path", "test_path"):
        if data.get(key) is not None:
            data[key] = str(Path(data[key]).expanduser().absolute())
            if not Path(data[key]).exists():
                raise InputError(f"data.{key}: {data[key]} does not exist")
    return settings


def training_settings(config: DictConfig) -> Settings:
    """The same for a training run, with its defaults filled in and no module of ours named."""
    settings = checked_settings(config)
    data = settings["data"]
    if data["val_fraction"] + data["test_fraction"] >= 1:
        raise InputError("data.val_fraction and data.test_fraction must add up to less than 1")
    if (levels := data.get("levels")) not in (None, "top_byte") and not _is_range(levels):
        raise InputError(f"data.levels must be [black,white], top_byte or null, not {levels}")
    if settings["init_from"] is not None:
        settings["init_from"] = str(Path(settings["init_from"]).expanduser().absolute())
    if settings["final_weights"] == "auto":
        overfits = data["name"] == "table" or settings["model"]["name"] == "timm"
        settings["final_weights"] = "best" if overfits or settings["patience"] else "last"
    _settle_rate(settings["optimizer"])
    del settings["default_lr"]
    settings["working_dir"] = str(Path.cwd())
    schedule, optimizer = settings["schedule"]["name"], settings["optimizer"]["name"]
    if schedule in ("convex", "strongly_convex") and optimizer != "sgd":
        raise InputError(f"schedule={schedule} is a rule for optimizer=sgd, not for {optimizer}")
    for group, node in settings.items():
        target = node.get("_target_") if isinstance(node, dict) else None
        if target is not None and target == built_in_target(group, node["name"]):
            del node["_target_"]
    make_controller = factory(settings["controller"], "controller")
    try:
        make_controller(micro_batch=settings["noise"]["micro_batch"])
    except InputError as error:  # a controller checks its own arguments, and names them first
        raise InputError(f"controller.{error}") from None
    return settings


def _settle_rate(node: Settings) -> None:
    """Only pilots need the usual rate, to start from."""
    if node["lr"] == "budget" and node["name"] != "muon":
        node["lr"] = "auto"  # only Muon's steps have a length that is known
    if node["lr"] != "auto":
        usual = node.pop("usual_lr")
        node["lr"] = usual if node["lr"] == "usual" else node["lr"]


def _is_range(pair: object) -> bool:
    numbers = isinstance(pair, list) and all(isinstance(each, int | float) for each in pair)
    return isinstance(pair, list) and numbers and len(pair) == 2 and 0 < pair[1] - pair[0] < inf


def resumed_settings(stored: Settings, config: DictConfig, overrides: list[str]) -> Settings:
    """A run's own settings, but for the few that say how to compute it."""
    check_node(config, "")
    settings = OmegaConf.create(stored)
    for override in overrides:
        key = override.partition("=")[0]
        if key in FREE_ON_RESUME:
            OmegaConf.update(settings, key, OmegaConf.select(config, key))
        elif key != "resume":
            raise InputError(f"resume continues with the run's own settings; drop {override}")
    return cast(Settings, OmegaConf.to_container(settings))


def check_node(node: DictConfig, prefix: str) -> None:
    kind = OmegaConf.get_type(node)
    if kind is None or not is_dataclass(kind):
        return
    known = {field.name: field for field in fields(kind)}
    if missing := [key for key in known if OmegaConf.is_missing(node, key)]:
        raise InputError(f"{prefix}{missing[0]} must be set: add {prefix}{missing[0]}=...")
    takes_arguments = issubclass(kind, TakesArguments) and node._target_ is not None
    for key in map(str, node):
        if key not in known and not takes_arguments:
            raise InputError(unknown_key(prefix, key, known, node.get("name", None)))
    for key, field in known.items():
        value = node[key]
        if isinstance(value, DictConfig):
            check_node(value, f"{prefix}{key}.")
        elif (requirement := field.metadata.get("requirement")) and value is not None:
            for item in value if isinstance(value, list | ListConfig) else [value]:
                requirement.check(**{prefix + key: item})


def unknown_key(prefix: str, key: str, known: Iterable[Any], option: str | None) -> str:
    """A message that names the key, and the one that was probably meant."""
    by_case = {name.lower(): prefix + name for name in known if name not in ("_target_", "name")}
    close = difflib.get_close_matches(key.lower(), by_case, n=1, cutoff=0.75)
    if close:
        return f"{prefix}{key} is not a setting; did you mean {by_case[close[0]]}?"
    owner = f" of {prefix[:-1]}={option}" if option else ""
    return f"{prefix}{key} is not a setting{owner}; there are {', '.join(by_case.values())}"
