"""Numbers and dates as spreadsheets write them. Each function takes a column's distinct texts."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

Floats = NDArray[np.float64]
POINT, COMMA = "point", "comma"
NO_NUMBER = ("-", "–", "—", ".", "na", "n/a", "nan", "none", "null")
MANY_AMOUNTS = 20  # fewer, as in "36 months" or "2nd", do as well as categories

_DECORATION = "[\\s\u00a0\u202f\u2009'’$€£¥₹%]"
_WITH_UNIT = r"^[-+−]?[\d.,]*\d\s?([^\d\s.,%][^\d\s]{0,9}[23]?)$"
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\\.?"
_DAY_AND_MONTH = r"^(\d\d?)[./-](\d\d?)[./-](?:\d{4}|\d\d)(?:[ T,].*)?$"
_DATE = (
    rf"\d{{4}}[./-]\d\d?[./-]\d\d?(?:[ T].*)?|{_DAY_AND_MONTH[1:-1]}"
    rf"|(?:\d\d?[ -]{_MONTH}|{_MONTH} \d\d?),?[ -]\d{{2,4}}(?:[ ,].*)?"
)


def _bare(texts: pd.Series[str]) -> pd.Series[str]:
    """Without currency and spaces, and with a plain minus for an accountant's brackets."""
    bare = texts.str.replace(_DECORATION, "", regex=True).str.replace("−", "-")
    return bare.str.replace(r"^\((.*)\)$", r"-\1", regex=True)


def _are_numbers(bare: pd.Series[str], mark: str) -> NDArray[np.bool_]:
    decimal, group = (r"\.", ",") if mark == POINT else (",", r"\.")
    whole = rf"(?:\d+|[1-9]\d?\d?(?:{group}\d\d\d)+|[1-9]\d?(?:{group}\d\d)+{group}\d\d\d)"
    number = rf"[-+]?(?:(?:{whole}(?:{decimal}\d*)?|{decimal}\d+)(?:e[-+]?\d+)?|inf|infinity)"
    return bare.str.fullmatch(number, case=False).to_numpy(bool)


def decimal_marks(texts: pd.Series[str]) -> tuple[set[str], NDArray[np.bool_]]:
    """The marks that some number can only have, and the numbers that either mark would fit."""
    bare = _bare(texts)
    point, comma = _are_numbers(bare, POINT), _are_numbers(bare, COMMA)
    shown = {
        mark for mark, only in ((POINT, point & ~comma), (COMMA, comma & ~point)) if only.any()
    }
    return shown, point & comma & bare.str.contains("[.,]").to_numpy(bool)


def parse_numbers(texts: pd.Series[str], mark: str) -> Floats:
    """NaN for what is no number."""
    bare = _bare(texts)
    bare = bare.where(_are_numbers(bare, mark)).str.replace("," if mark == POINT else ".", "")
    values = bare.str.replace(",", ".").astype(float).to_numpy()
    return np.where(texts.str.endswith("%"), values / 100, values)


def unit_of(texts: pd.Series[str]) -> str:
    """The word that follows most of the numbers, as in 39.1 mm, or else ""."""
    units = texts.str.extract(_WITH_UNIT)[0].value_counts()
    common = units.index[units >= max(MANY_AMOUNTS, len(texts) / 2)]
    return str(common[0]) if len(common) else ""


def lookalikes(texts: pd.Series[str]) -> list[str]:
    """The first few that differ only in case, width or a last full stop, if any do."""
    plain = texts.str.normalize("NFKC").str.casefold().str.removesuffix(".")
    return texts[plain.isin(plain[plain.duplicated()][:1])].tolist()


def are_dates(texts: pd.Series[str]) -> NDArray[np.bool_]:
    return texts.str.fullmatch(_DATE, case=False).to_numpy(bool)


def day_orders(texts: pd.Series[str]) -> tuple[set[bool], NDArray[np.bool_]]:
    """Whether some date can only have its day first, or second; and the dates that fit both."""
    first, second = texts.str.extract(_DAY_AND_MONTH).astype(float).to_numpy().T
    dotted = texts.str.match(r"\d\d?\.").to_numpy(bool)  # which no country writes month first
    shown = {
        order for order, only in ((True, (first > 12) | dotted), (False, second > 12)) if only.any()
    }
    return shown, (first <= 12) & (second <= 12) & (first != second)


def parse_dates(texts: pd.Series[str], day_first: bool) -> Floats:
    """Days since 1970, or NaN for what is no date."""
    options: dict[str, Any] = {"errors": "coerce", "utc": True}

    def days(dates: pd.Series[str], **form: Any) -> Floats:
        since = pd.to_datetime(dates, **form, **options) - pd.Timestamp(0, tz="UTC").as_unit("s")
        return np.array(since.dt.total_seconds() / 86400)

    texts = texts.where(are_dates(texts))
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
