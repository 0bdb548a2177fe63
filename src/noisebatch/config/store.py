"""Hands the schemas to Hydra, as the dataclasses that it takes."""

from dataclasses import field, fields, make_dataclass
from functools import cache
from typing import Any, Self

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, OmegaConf

from noisebatch import control
from noisebatch.config.schema import CUSTOM, OPTION, SCHEMAS, Schema


class TakesArguments:
    """Marks the dataclasses of the `CUSTOM` schemas."""


class _Shared(dict[str, Any]):
    """Is never copied. Hydra would copy its whole store at every lookup, and then the entry."""

    def __deepcopy__(self, _: object) -> Self:
        return self


def _dataclass(name: str, schema: Schema, *more: Any) -> type:
    own = []
    for key, setting in schema.items():
        if isinstance(setting, dict):
            own.append((key, inner := _dataclass(key, setting), field(default_factory=inner)))
        else:
            own.append((key, setting.kind, field(default=MISSING, metadata=setting._asdict())))
    return make_dataclass(name, [*own, *more], bases=(TakesArguments,) if name in CUSTOM else ())


def _choose(option: str, wanted: str, then: Any, otherwise: Any) -> Any:
    return then if option in wanted.split() else otherwise


@cache
def register() -> None:
    """Give the YAML files `/hydra/schema/<name>` and `${if_in:x,a b,then,else}`.

    Under `hydra/`, `--help` does not offer the schemas. A controller's schema is its own fields.
    """
    OmegaConf.register_resolver("if_in", _choose, replace=True)
    kinds = [_dataclass(name, schema) for name, schema in SCHEMAS.items()]
    for name in (name for name in vars(control) if name.endswith("Controller")):
        own = [f for f in fields(getattr(control, name)) if f.name not in ("micro_batch", "unit")]
        kinds.append(_dataclass(name, OPTION, *((f.name, f.type, f.default) for f in own)))
    store = ConfigStore.instance()
    for kind in kinds:
        store.store(group="hydra/schema", name=kind.__name__, node=kind)
    store.repo["hydra"] = _Shared(store.repo["hydra"])
