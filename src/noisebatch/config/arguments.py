"""The command line as people type it, made into one that Hydra takes."""

import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

_OVERRIDE = re.compile(r"[+~]*([A-Za-z_][\w./@]*)=(.*)", re.DOTALL)


def is_sweep(arguments: list[str]) -> bool:
    return bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))


def given_values(arguments: list[str]) -> dict[str, str]:
    """Each override's key, and its value as it was typed."""
    return {found[1]: found[2] for found in map(_OVERRIDE.fullmatch, arguments) if found}


def quote(text: str) -> str:
    return QuotedString(text, Quote.double).with_quotes()


def as_typed(value: object) -> str:
    """A value in the grammar of Hydra's overrides."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_typed(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(as_typed, value)) + "]"
    return quote(value) if isinstance(value, str) else "null" if value is None else str(value)


def quoted_where_needed(arguments: list[str]) -> list[str]:
    """Hydra's grammar has no place for an accent or a bracket, as paths and columns have them."""
    parser, sweep = OverridesParser.create(), is_sweep(arguments)

    def mended(argument: str) -> str:
        if not (found := _OVERRIDE.fullmatch(argument)):
            return argument
        try:
            parser.parse_override(argument)
        except HydraException:
            return argument[: found.start(2)] + _quote_items(found[2], sweep)
        return argument

    return [mended(argument) for argument in arguments]


def _quote_items(value: str, sweep: bool) -> str:
    if value.startswith("[") and value.endswith("]"):
        return f"[{_quote_items(value[1:-1], True)}]"
    return ",".join(quote(item.strip()) for item in value.split(",")) if sweep else quote(value)
