"""Name each configuration by what sets it apart from the others."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from noisebatch.reporting.settings import Settings


def name_all(configurations: Sequence[Settings]) -> list[str]:
    """Short names, such as `raw C=50`. Distinct settings get distinct names."""
    telling = _telling_settings(configurations)
    _separate_namesakes(configurations, telling)
    _round_long_numbers(telling)
    labels = _short_labels({key for shown in telling for key in shown})
    names = []
    for settings, shown in zip(configurations, telling, strict=True):
        # The controller is what most reports compare, so it leads and needs no key.
        words = [shown["controller"]] if "controller" in shown else []
        words += [f"{labels[key]}={value}" for key, value in shown.items() if key != "controller"]
        names.append(" ".join(words) or settings.get("controller", "run"))
    return names


def _telling_settings(configurations: Sequence[Settings]) -> list[Settings]:
    """The settings that vary. A group's fields are compared only within one of its options."""

    def scope(settings: Settings, key: str) -> tuple[str, str | None]:
        group, _, field = key.partition(".")
        return key, settings.get(group) if field else None

    values = defaultdict(set)
    for settings in configurations:
        for key, value in settings.items():
            values[scope(settings, key)].add(value)
    return [
        {key: value for key, value in settings.items() if len(values[scope(settings, key)]) > 1}
        for settings in configurations
    ]


def _separate_namesakes(configurations: Sequence[Settings], telling: list[Settings]) -> None:
    """Where two configurations differ only in a key that one of them lacks, show that key."""
    namesakes = defaultdict(list)
    for settings, shown in zip(configurations, telling, strict=True):
        namesakes[frozenset(shown.items())].append((settings, shown))
    for members in namesakes.values():
        for settings, shown in members:
            for key, value in settings.items():
                if any(key not in other for other, _ in members):
                    shown[key] = value


def _round_long_numbers(telling: list[Settings]) -> None:
    """Such as a penalty of 1 / n, to four digits, unless two values would then look alike."""
    values = {value for shown in telling for value in shown.values()}
    long = (value for value in values if re.fullmatch(r"\d+\.\d{8,}(e-\d+)?", value))
    short = {value: f"{float(value):.4g}" for value in long}
    uses = Counter(short.get(value, value) for value in values)
    for shown in telling:
        shown |= {key: short[v] for key, v in shown.items() if v in short and uses[short[v]] == 1}


def _short_labels(keys: set[str]) -> dict[str, str]:
    """`lr` for `optimizer.lr`, unless that would be ambiguous or say nothing (`_target_`)."""
    fields = {key: key.rpartition(".")[2] for key in keys}
    uses = Counter(fields.values())
    return {
        key: field if uses[field] == 1 and not field.startswith("_") else key
        for key, field in fields.items()
    }
