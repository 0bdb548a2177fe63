"""`init_from`: an earlier run's settings, as the defaults of the new one."""

from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser

from noisebatch.config.arguments import as_typed, given_values
from noisebatch.config.build import CONF, Settings
from noisebatch.config.schema import CUSTOM, GROUPS
from noisebatch.errors import InputError
from noisebatch.runs.folder import RunFolder

_OWN_TO_A_RUN = ("resume", "init_from", "working_dir", "progress_bar", "device")
_OF_THE_WEIGHTS = ("data", "model", "loss", "metric")
_OPEN_SCHEMAS = {
    ("data", "custom"): "CustomData",
    ("model", "custom"): "Custom",
    ("model", "timm"): "Timm",
    ("loss", None): "CustomOrAuto",
    ("metric", None): "CustomOrAuto",
}


def inherit_settings(arguments: list[str]) -> list[str]:
    """Hand Hydra the earlier run's settings. Returns the overrides that select them, if any."""
    given = given_values(arguments)
    if given.get("init_from", "null") == "null":
        return []
    override = OverridesParser.create().parse_override(f"init_from={given['init_from']}")
    if override.is_sweep_override():
        raise InputError("init_from takes one run, whose settings all the jobs start from")
    stored = RunFolder(Path(str(override.value())).expanduser()).read_training_config()
    kept = {
        key: _without_given(key, node, given)
        for key, node in stored.items()
        if key not in _OWN_TO_A_RUN and not _is_replaced(key, node, given)
        if key in _OF_THE_WEIGHTS or "experiment" not in given
    }
    options = {group: kept[group]["name"] for group in GROUPS if group in kept}
    defaults = [
        {f"override /{group}": option}
        for group, option in options.items()
        if (CONF / group / f"{option}.yaml").is_file()
    ]
    # Only an override can add a key that the schema lacks.
    extras = [
        f"+{group}.{name}={as_typed(kept[group].pop(name))}"
        for group in _OF_THE_WEIGHTS
        if group in kept
        for name in _own_arguments(group, kept[group])
    ]
    node = {"defaults": ["_self_", *defaults], **kept}
    ConfigStore.instance().store("earlier", node, "hydra/init_from", "_global_", replace=True)
    return ["+hydra/init_from=earlier", *extras]


def _own_arguments(group: str, node: Settings) -> list[str]:
    """The keys that were added for a `_target_`."""
    option = node["name"] if group in ("data", "model") else None
    schema = _OPEN_SCHEMAS.get((group, option))
    return [name for name in node if name not in CUSTOM[schema]] if schema else []


def _is_replaced(key: str, node: Settings, given: dict[str, str]) -> bool:
    if key in GROUPS:
        return given.get(key, node["name"]) != node["name"] or f"{key}._target_" in given
    return key == "budget" and any(name.startswith("budget.") for name in given)


def _without_given(key: str, node: Any, given: dict[str, str]) -> Any:
    """Hydra refuses `+key` where the key has a value."""
    if not isinstance(node, dict):
        return node
    gone = given.keys() | ({"data.val_path", "data.test_path"} if "data.path" in given else set())
    return {
        name: _without_given(f"{key}.{name}", value, given)
        for name, value in node.items()
        if f"{key}.{name}" not in gone
    }
