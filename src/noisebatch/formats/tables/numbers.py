"""Numbers as spreadsheets write them. Each function takes a column's distinct texts."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
POINT, COMMA = "point", "comma"
MANY_AMOUNTS = 20  # fewer, as in "36 months" or "2nd", do as well as categories

_SPACES, _CURRENCIES = " \t\u00a0\u202f\u2009", "$€£¥₹"
_GROUPING = _SPACES + "'’"
_SIGNS = {"#": 1, "+#": 1, "-#": -1, "−#": -1, "(#)": -1}
_AROUND = f"{_SPACES}{_CURRENCIES}%+-−()"
_ONLY_SIGNS = str.maketrans("", "", f"{_SPACES}{_CURRENCIES}%")
_WITH_UNIT = re.compile(r"[-+−]?[\d.,]*\d\s?([^\d\s.,%][^\d\s]{0,9}[23]?)")


def _notation(decimal: str, thousands: str) -> tuple[re.Pattern[str], dict[int, int | None]]:
    """What such a number looks like without its sign, and how it becomes Python's."""
    group = f"[{thousands}{_GROUPING}]"
    whole = rf"\d+|[1-9]\d?\d?(?:{group}\d\d\d)+|[1-9]\d?(?:{group}\d\d)+{group}\d\d\d"
    number = rf"(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[-+]?\d+)?|inf|infinity"
    return re.compile(number, re.I), str.maketrans(decimal, ".", thousands + _GROUPING)


_NOTATIONS = {POINT: _notation(".", ","), COMMA: _notation(",", ".")}


def _value(text: str, mark: str) -> float:
    digits, (pattern, to_python) = text.strip(_AROUND), _NOTATIONS[mark]
    if not pattern.fullmatch(digits):
        return math.nan
    sign = _SIGNS.get(text.replace(digits, "#").translate(_ONLY_SIGNS), math.nan)
    return sign * float(digits.translate(to_python)) / (100 if "%" in text else 1)


class Readings(NamedTuple):
    """Each text's value under either decimal mark, or NaN where it is no number."""

    point: Floats
    comma: Floats

    @classmethod
    def of(cls, texts: Sequence[str]) -> Readings:
        return cls(*(np.array([_value(text, mark) for text in texts]) for mark in (POINT, COMMA)))

    @property
    def mark(self) -> str | None:
        """The mark that some number can only have, unless another can only have the other."""
        no_point, no_comma = np.isnan(self.point), np.isnan(self.comma)
        point, comma = (no_comma & ~no_point).any(), (no_point & ~no_comma).any()
        return None if point == comma else POINT if point else COMMA

    @property
    def unclear(self) -> NDArray[np.bool_]:
        """Where both marks fit, and give two values."""
        return (self.point < self.comma) | (self.point > self.comma)


def in_another_unit(texts: Sequence[str], values: Floats) -> NDArray[np.bool_]:
    """The amounts that cannot be compared with most: in another currency, or not in percent."""
    amounts: NDArray[np.bool_] = np.abs(values) > 0
    joined = "".join(texts)
    odd = np.zeros(len(texts), bool)

    def having(symbol: str) -> NDArray[np.bool_]:
        return amounts & np.fromiter((symbol in text for text in texts), bool)

    currencies = sorted((having(each) for each in _CURRENCIES if each in joined), key=np.sum)
    percent = sorted((having("%"), amounts & ~having("%")), key=np.sum) if "%" in joined else []
    for rarer in (*currencies[:-1], *percent[:-1]):
        odd |= rarer
    return odd


def unit_of(texts: Sequence[str]) -> str:
    """The word that follows most of the numbers, as in 39.1 mm, or else ""."""
    units = Counter(found[1] for found in map(_WITH_UNIT.fullmatch, texts) if found)
    unit, count = max(units.items(), key=lambda item: item[1], default=("", 0))
    return unit if count >= max(MANY_AMOUNTS, len(texts) / 2) else ""
