"""Objects from their config groups."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from hydra.errors import InstantiationException
from hydra.utils import UNSAFE_DISABLE_EXECUTION_CHECKS, instantiate

from noisebatch.errors import InputError, NoisebatchError

Settings = dict[str, Any]
# A config is its user's code: `_target_` may name any function, and that may return any model.
ANY_TARGET = UNSAFE_DISABLE_EXECUTION_CHECKS
_PACKAGE = Path(__file__).parents[1]
# A wheel carries the folder inside the package; a checkout has it at the top.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


@cache
def built_in_target(group: str, option: str) -> str | None:
    """Where the code of one of our options is today. A run stores only the option's name."""
    path = CONF / group / f"{option}.yaml"
    node: Any = yaml.safe_load(path.read_bytes()) if path.is_file() else {}
    target = str(node.get(group, node).get("_target_"))
    return target if target.startswith("noisebatch.") else None


def factory(node: Settings, key: str, skip: Collection[str] = ()) -> Any:
    """The node's `_target_`, with its other keys and those under `kwargs` bound as arguments."""
    ours = {"kwargs", *skip} | (set() if "." in key else {"name"})  # only a group has options
    arguments = {name: value for name, value in node.items() if name not in ours}
    if not isinstance(kwargs := node.get("kwargs") or {}, dict):
        raise InputError(f"{key}.kwargs holds arguments by name: write +{key}.kwargs.NAME=...")
    arguments |= kwargs
    if "_target_" not in node:
        arguments["_target_"] = built_in_target(key, node["name"])
        if arguments["_target_"] is None:
            raise InputError(f"{key}={node['name']} does not exist in this noisebatch")
    try:
        return instantiate(
            arguments, _partial_=True, _convert_="all", _execution_whitelist_=ANY_TARGET
        )
    except InstantiationException as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise InputError(f"{key}._target_: cannot load {arguments['_target_']}: {cause}") from error


def build(settings: Settings, key: str, *args: Any, skip: Collection[str] = (), **more: Any) -> Any:
    """Call the `_target_` of a group of ours."""
    return factory(settings[key], key, skip)(*args, **more)


@contextmanager
def as_input_error(culprit: str) -> Iterator[None]:
    """Turn whatever the user's own code raises, while a run is set up, into an `InputError`."""
    try:
        yield
    except NoisebatchError:
        raise
    except Exception as error:
        raise InputError(f"{culprit}: {type(error).__name__}: {error}") from error


def build_custom(node: Settings, key: str, skip: Collection[str] = ()) -> Any:
    """Call a `_target_` that the user named."""
    if not isinstance(node, dict) or "_target_" not in node:
        raise InputError(f"{key} needs a _target_")
    with as_input_error(f"{key}._target_={node['_target_']}"):
        return factory(node, key, skip)()


def build_callable(node: Settings | str, key: str) -> Any:
    """A function that the user named, with its arguments bound, or an instance of a class."""
    node = {"_target_": node} if isinstance(node, str) else node
    if not isinstance(node, dict) or "_target_" not in node:
        raise InputError(f"{key} needs a _target_")
    bound = factory(node, key)
    return build_custom(node, key) if isinstance(bound.func, type) else bound
