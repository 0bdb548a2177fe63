"""CSV in which users' text stays text."""

import pandas as pd


def defused(texts: pd.Series[str]) -> pd.Series[str]:
    """A spreadsheet would run text that starts like a formula; a leading quote keeps it text."""
    formulas = texts.str.match(r"[=+\-@\t\r]", na=False)
    return texts.mask(formulas & ~texts.str.fullmatch(r"-\d+(\.\d+)?", na=False), "'" + texts)


def text_kept(frame: pd.DataFrame) -> pd.DataFrame:
    kept = frame.copy()
    for name, column in frame.select_dtypes(exclude="number").items():
        kept[name] = defused(column)
    return kept
