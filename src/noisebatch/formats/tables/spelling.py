"""Texts that are typed in different ways, and mean the same."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

_STRAIGHTENED = str.maketrans("‘’“”‐–—−", "''\"\"----")


def plain_text(text: str) -> str:
    """Without what a word processor changes: the forms of spaces, quotes, dashes and letters."""
    return " ".join(unicodedata.normalize("NFKC", text).translate(_STRAIGHTENED).split())


def plain_name(name: str) -> str:
    """What spellings of one column's name have in common."""
    return plain_text(name).casefold()


def plain_value(text: str) -> str:
    """What spellings of one category have in common. pandas writes 7 as 7.0 beside a gap."""
    return re.sub(r"(?<=\d)\.0$|(?<=\w)\.$", "", plain_name(text))


def lookalikes(texts: Iterable[str]) -> list[str]:
    """The first few that differ only in typography, case or a last full stop, if any do."""
    groups = defaultdict(list)
    for text in texts:
        groups[plain_value(text)].append(text)
    return next((group for group in groups.values() if len(group) > 1), [])
