"""Simulated shares on New York's calendar. Each `turn` has its own prices, names and last day."""

from functools import cache

import exchange_calendars
import numpy as np
import pandas as pd

BARS = 257
"""What dualcast-mini reads of a daily series."""


@cache
def _sessions() -> pd.DatetimeIndex:
    return exchange_calendars.get_calendar("XNYS", start="2012-01-01", end="2025-12-31").sessions


def days(length: int, turn: int = 0) -> pd.DatetimeIndex:
    return _sessions()[: len(_sessions()) - turn][-length:].as_unit("us").rename("date")


def five_minutes(length: int, turn: int = 0) -> pd.DatetimeIndex:
    """The ends of bars, up to a close in the autumn, before the half days."""
    sessions = days(-(-length // 78), 42 + turn).tz_localize("America/New_York")
    minutes = np.tile(575 + 5 * np.arange(78), len(sessions))
    return (sessions.repeat(78) + pd.to_timedelta(minutes, "min"))[-length:]


def closes(count: int, length: int, turn: int = 0, size: float = 0.012) -> np.ndarray:
    """[series, bar] in cents, with fat tails, a market factor and volatility that wanders."""
    random = np.random.default_rng([count, length, turn])
    shocks = 0.6 * random.standard_t(5, length) + 0.8 * random.standard_t(5, (count, length))
    levels = pd.DataFrame(random.normal(0, 2, (length + 100, count))).ewm(span=40).mean().to_numpy()[100:].T
    # No move is so large that the checks would take it for a split.
    return (100 * np.exp((size * shocks * np.exp(levels)).clip(-0.15, 0.15).cumsum(1))).round(2)


def long_frame(closes: np.ndarray, stamps: pd.Index | None = None, turn: int = 0) -> pd.DataFrame:
    """With the opens, highs, lows and volumes that accuracy is scored with."""
    (count, length), random = closes.shape, np.random.default_rng(turn)
    stamps, close = days(length, turn) if stamps is None else stamps, closes.ravel()
    size, before = np.diff(np.log(closes)).std(), np.c_[closes[:, :1], closes[:, :-1]].ravel()
    opening = before * np.exp(random.normal(0, 0.3 * size, len(close)))
    wicks = np.exp(random.exponential(0.3 * size, (2, len(close))))
    columns = {
        "item_id": np.repeat([f"S{turn:03}{number:04}" for number in range(count)], length),
        "timestamp": stamps[np.tile(np.arange(length), count)],
        "open": opening.round(2),
        "high": (np.maximum(opening, close) * wicks[0]).round(2),
        "low": (np.minimum(opening, close) / wicks[1]).round(2),
        "close": close,
        "volume": random.lognormal(12, 0.4, len(close)).round(),
    }
    return pd.DataFrame(columns)


def daily_bars(count: int, length: int = BARS, turn: int = 0) -> pd.DataFrame:
    return long_frame(closes(count, length, turn), turn=turn)


def daily_prices(count: int, length: int) -> pd.DataFrame:
    """A column of closes for each series. The last 370 days are ones that no bundled model has seen."""
    return pd.DataFrame(closes(count, length).T, days(length)).add_prefix("S")
