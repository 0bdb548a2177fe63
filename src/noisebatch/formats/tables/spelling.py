"""Texts that are typed in different ways, and mean the same."""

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


def lookalikes(texts: Iterable[str]) -> list[str]:
    """The first few that differ only in typography, case or a last full stop, if any do."""
    groups = defaultdict(list)
    for text in texts:
        groups[plain_name(text).removesuffix(".")].append(text)
    return next((group for group in groups.values() if len(group) > 1), [])
