"""Dates as spreadsheets write them. Each function takes a column's distinct texts."""

import re
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

from noisebatch.formats.tables.numbers import Floats

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\\.?"
_IN_FIGURES = r"^(\d\d?)[./-](\d\d?)[./-](\d{4}|\d\d)(?:[ T,].*)?$"
_FAR_OFF = (pd.Timestamp("2050") - pd.Timestamp(0)).days
_DATE = re.compile(
    rf"\d{{4}}[./-]\d\d?[./-]\d\d?(?:[ T].*)?|{_IN_FIGURES[1:-1]}"
    rf"|(?:\d\d?[ -]{_MONTH}|{_MONTH} \d\d?),?[ -]\d{{2,4}}(?:[ ,].*)?",
    re.IGNORECASE,
)


def are_dates(texts: Iterable[str]) -> NDArray[np.bool_]:
    return np.fromiter((bool(_DATE.fullmatch(text)) for text in texts), bool)


class Orders(NamedTuple):
    """The dates that can only have their day first, or their month; and those that fit both.

    Attributes:
        year_first: those whose last figure runs through a month's days, as in 24-03-31.
    """

    day_first: NDArray[np.bool_]
    month_first: NDArray[np.bool_]
    unclear: NDArray[np.bool_]
    year_first: NDArray[np.bool_]

    @classmethod
    def of(cls, texts: pd.Series[str]) -> Orders:
        figures = texts.str.extract(_IN_FIGURES).astype(float)
        first, second, last = figures.to_numpy().T
        dotted = texts.str.match(r"\d\d?\.\d").to_numpy(bool)  # which no country writes month first
        firsts, _, lasts = figures.nunique()
        ends_in_days = lasts > max(firsts, 20) and not ((second > 12) | (last > 31)).any()
        return cls(
            ((first > 12) | dotted) & (second <= 12),
            (second > 12) & (first <= 12),
            (first <= 12) & (second <= 12) & (first != second),
            (last > 0) & ends_in_days,
        )


def lack_a_century(texts: pd.Series[str], days: Floats) -> NDArray[np.bool_]:
    """pandas reads the year 55 as 2055, though it is more often one of birth."""
    return (days >= _FAR_OFF) & ~texts.str.contains(r"\d{4}").to_numpy(bool)


def parse_dates(texts: pd.Series[str], day_first: bool) -> Floats:
    """Days since 1970, or NaN for what is no date."""
    options: dict[str, Any] = {"errors": "coerce", "utc": True}

    def days(dates: pd.Series[str], **form: Any) -> Floats:
        since = pd.to_datetime(dates, **form, **options) - pd.Timestamp(0, tz="UTC").as_unit("s")
        return np.array(since.dt.total_seconds() / 86400)

    texts = texts.where(are_dates(texts.tolist()))
    values = days(texts, format="ISO8601")
    others = ~texts.str.match(r"\d{4}", na=True).to_numpy(bool)
    if others.any() and (usual := _usual_form(texts[others], day_first)):
        values[others] = days(texts[others], format=usual)
    if (others := others & np.isnan(values)).any():  # pandas is slow to look at each one
        values[others] = days(texts[others], format="mixed", dayfirst=day_first)
    return values


def _usual_form(dates: pd.Series[str], day_first: bool) -> str | None:
    with warnings.catch_warnings(action="ignore"):  # of an order that is checked below
        form = guess_datetime_format(dates.iloc[0], day_first) or ""
    return None if form.startswith("%m" if day_first else "%d") and "%m" in form else form
