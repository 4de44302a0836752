"""Files of returns, which become an index that stands at 100 before each series' first return."""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from dualcast.data.read.cells import as_text, key, matches, named, text_of
from dualcast.data.read.options import ReadOptions
from dualcast.errors import InputError

REMEDY = "--values returns, log-returns or percent-returns"
_NAME = re.compile(
    r"(log|simple|total|daily|weekly|monthly|adj)*(ret|returns?)|pctch(g|ange)|change(percent|%)|涨跌幅"
)
_BASE = 100.0
_LARGEST_DAILY, _LARGEST_SLOWER = 0.1, 0.3
"""Of the median size of a return. The wildest coins reach half of that, and percentages far more."""


def returns_column(names: list[str], options: ReadOptions) -> str | None:
    """The column that is named as returns, if they are to be read and the user chose none."""
    found = [name for name in names if _NAME.fullmatch(key(name))]
    if not found or options.price_column is not None or options.wide:
        return None
    if options.values is None and len(found) == len(names) and not named("price", names):
        raise InputError(f"{found[0]!r} holds returns, not prices; read it with {REMEDY}")
    if options.values is not None and len(found) > 1:
        raise InputError(f"{found[0]!r} and {found[1]!r} both hold returns; choose one with --price-column")
    return found[0] if options.values else None


def without_percent(cells: pd.Series) -> pd.Series:
    return cells if cells.dtype.kind in "iuf" else text_of(cells).str.removesuffix("%")


def parse_returns(cells: pd.Series, values: str, parse: Callable[[pd.Series], np.ndarray]) -> np.ndarray:
    """In the unit that `values` names. A cell may say that it is a percentage."""
    if cells.dtype.kind in "iuf" or not (marked := matches(as_text(cells), r".*%")).any():
        return parse(cells)
    unit = 1 if values == "percent-returns" else 0.01
    return parse(without_percent(cells)) * np.where(marked, unit, 1)


def compounded(frame: pd.DataFrame, values: str) -> pd.DataFrame:
    """From a frame whose closes are returns. The rest of each bar is left out."""
    returns, stamps = frame["close"] / (100 if values == "percent-returns" else 1), frame["timestamp"]
    daily = stamps.dtype.kind == "M" and stamps.diff().abs().median() < pd.Timedelta(days=5)
    if (usual := returns.abs().median()) > (_LARGEST_DAILY if daily else _LARGEST_SLOWER):
        raise InputError(
            f"as {values}, the usual move would be {usual:.0%}. If the numbers are percentages, pass "
            "--values percent-returns; if they are prices, leave --values out"
        )
    if values != "log-returns" and (impossible := returns < -1).any():
        item_id, stamp, given = frame.loc[impossible.idxmax(), ["item_id", "timestamp", "close"]]
        raise InputError(
            f"{item_id!r} has a return of {given:g} at {stamp}, which is a loss of more than everything; "
            "empty that cell if it marks a missing value, or pass --values percent-returns"
        )
    with np.errstate(all="ignore"):
        growth = np.exp(returns) if values == "log-returns" else 1 + returns
    return frame[["item_id", "timestamp"]].assign(close=_BASE * growth.groupby(frame["item_id"]).cumprod())


def look_like_returns(close: np.ndarray) -> bool:
    """Their sign keeps changing, as that of no price or spread does."""
    falls = close[close != 0] < 0
    return len(falls) > 8 and bool(np.mean(falls[1:] != falls[:-1]) > 0.25)
