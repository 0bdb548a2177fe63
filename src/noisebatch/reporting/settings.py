"""The part of a config that defines an experiment, as text that can be compared and shown."""

import json
import re
from typing import Any

from noisebatch.runs.folder import flatten

Settings = dict[str, str]

# Runs that differ only in these are repeats of one experiment.
INCIDENTAL = (
    "seed",
    "resume",
    "checkpoint",
    "evaluation",
    "progress_bar",
    "data.cache",
    "working_dir",
)


def settings_of(config: dict[str, Any]) -> Settings:
    """Dotted keys and their values. A group's own key holds its option: `controller: raw`."""
    settings: Settings = {}
    for group, content in config.items():
        if group == "budget" and isinstance(content, dict):
            # One setting, so that 300 steps and 300 seconds are seen to differ.
            limits = (f"{_text(n)} {unit}" for unit, n in content.items() if n is not None)
            settings[group] = ", ".join(limits)
            continue
        if isinstance(content, dict) and "name" in content:
            content = dict(content)
            option = content.pop("name")
            if option in ("custom", None):
                option = content.pop("_target_", option)
            settings[group] = _text(option)
        settings |= {key: _text(value) for key, value in flatten({group: content}).items()}
    return {key: value for key, value in settings.items() if not _is_incidental(key)}


def _is_incidental(key: str) -> bool:
    return key in INCIDENTAL or key.partition(".")[0] in INCIDENTAL


def _text(value: Any) -> str:
    """Equal values get equal text (100 and 100.0), and others never do (1 and "1")."""
    is_word = isinstance(value, str) and re.fullmatch(r"(?![\d-])[\w./~-]+", value)
    if is_word and value not in ("null", "true", "false", "NaN", "Infinity"):
        return str(value)
    return json.dumps(value, ensure_ascii=False, default=str).removesuffix(".0")
