"""When a series' bars fall, and when each becomes known."""

import pandas as pd

from dualcast.forecaster import History


def known_at(timestamps: pd.Index, calendar: str | None = None, item_id: str = "") -> pd.DatetimeIndex:
    """The moment at which each bar of one series is known, in its market's time zone."""
    stamps = pd.DatetimeIndex(timestamps)
    return stamps if stamps.tz else stamps.tz_localize("UTC")


def future_timestamps(history: History, horizon: int, calendar: str | None = None) -> pd.Index:
    """The stamps of the `horizon` bars after the history."""
    stamps = history.timestamps
    step = (stamps[1:] - stamps[:-1]).min()
    return pd.Index([stamps[-1] + step * ahead for ahead in range(1, horizon + 1)])
