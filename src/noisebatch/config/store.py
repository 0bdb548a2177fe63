"""Hands the schemas to Hydra."""

from collections.abc import Iterable
from typing import Any, Self

from hydra.core.config_store import ConfigStore


class _Shared(dict[str, Any]):
    """Hydra copies its whole store at every lookup, though it also copies each entry it loads."""

    def __deepcopy__(self, _: object) -> Self:
        return self


def store_schemas(schemas: Iterable[type]) -> None:
    """Each becomes `/hydra/schema/<its name>`. Under `hydra/`, `--help` does not offer them."""
    store = ConfigStore.instance()
    for schema in schemas:
        store.store(group="hydra/schema", name=schema.__name__, node=schema)
    store.repo["hydra"] = _Shared(store.repo["hydra"])
