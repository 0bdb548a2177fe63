"""Objects from their config groups."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from noisebatch.errors import InputError, NoisebatchError

Settings = dict[str, Any]


def factory(node: Settings, key: str, skip: Collection[str] = ()) -> Any:
    """The node's `_target_`, with its other keys bound as arguments."""
    arguments = {name: value for name, value in node.items() if name not in ("name", *skip)}
    try:
        return instantiate(arguments, _partial_=True, _convert_="all")
    except InstantiationException as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise InputError(f"{key}._target_: cannot load {node['_target_']}: {cause}") from error


def build(settings: Settings, key: str, *args: Any, skip: Collection[str] = (), **more: Any) -> Any:
    """Call the `_target_` of a group of ours."""
    return factory(settings[key], key, skip)(*args, **more)


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Whatever the user's own code raises while a run is set up is a matter of their input."""
    try:
        yield
    except NoisebatchError:
        raise
    except Exception as error:
        raise InputError(f"{culprit}: {type(error).__name__}: {error}") from error


def build_own(node: Settings, key: str, skip: Collection[str] = ()) -> Any:
    """Call a `_target_` that the user named."""
    if not isinstance(node, dict) or "_target_" not in node:
        raise InputError(f"{key} needs a _target_")
    with blaming(f"{key}._target_={node['_target_']}"):
        return factory(node, key, skip)()
