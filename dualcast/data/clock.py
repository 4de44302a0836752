"""Which news is known at an origin. Forecasts, training and backtests all ask here."""

from datetime import tzinfo
from typing import Any

import numpy as np
import pandas as pd

from dualcast.data.read.news import as_news
from dualcast.data.stamps import localise_late
from dualcast.errors import InputError
from dualcast.forecaster import History

_REST_OF_DAY = np.timedelta64(1, "D") - np.timedelta64(1, "us")


class NewsIndex:
    """News prepared for many look-ups. After the first for a series, each is a binary search."""

    def __init__(self, news: Any) -> None:
        self.frame = as_news(news)
        ids = self.frame["item_id"]
        self._rows = ids.groupby(ids.str.upper()).indices
        self._general = np.flatnonzero(ids.isna())
        self._timelines: dict[tuple[str, str], tuple[pd.DataFrame, np.ndarray]] = {}

    def concerns(self, item_id: str) -> bool:
        return item_id.upper() in self._rows or len(self._general) > 0

    def timeline(self, item_id: str, zone: tzinfo) -> tuple[pd.DataFrame, np.ndarray]:
        """A series' items in the order in which they became known, and those moments in UTC."""
        key = (item_id, str(zone))
        if key not in self._timelines:
            own = self._rows.get(item_id.upper(), self._general[:0])
            items = self.frame.take(np.union1d(own, self._general))
            moments = _latest_reading(items, zone)
            order = np.argsort(moments, kind="stable")
            self._timelines[key] = items.take(order).reset_index(drop=True), moments[order]
        return self._timelines[key]


def known_news(news: NewsIndex | pd.DataFrame, item_id: str, moment: pd.Timestamp) -> pd.DataFrame:
    """The items about a series, or about every series, that were public before `moment`, oldest first.

    `moment` is in the market's time zone, as `known_at` gives it. For many origins pass a `NewsIndex`.
    """
    if moment.tzinfo is None:
        raise InputError(f"the moment {moment} has no time zone; known_at gives the moment of a bar")
    index = news if isinstance(news, NewsIndex) else NewsIndex(news)
    items, moments = index.timeline(item_id, moment.tzinfo)
    return items.iloc[: moments.searchsorted(moment.to_datetime64(), side="left")]


def _latest_reading(items: pd.DataFrame, zone: tzinfo) -> np.ndarray:
    """A date counts from its end, and a time with no zone as UTC or the market's, whichever is later."""
    clock, as_utc = items["clock"].to_numpy(), _stated(items)
    return np.where(clock == "exact", as_utc, np.maximum(as_utc, localise_late(as_utc, zone)))


def recent_news(history: History, bars: int) -> pd.DataFrame | None:
    """The known items dated within a history's last `bars` bars, or its last day if that is longer."""
    if history.news is None or not isinstance(history.timestamps, pd.DatetimeIndex):
        return None
    since = _recent_since(history.timestamps[-1 - bars :], bars)[-1]
    return history.news[_stated(history.news) >= since]


def has_recent_news(
    news: NewsIndex, item_id: str, stamps: pd.DatetimeIndex, moments: pd.DatetimeIndex, bars: int
) -> np.ndarray:
    """For each bar of a series, known at `moments`, whether `recent_news` would find anything."""
    items, public = news.timeline(item_id, moments.tz)
    known = public.searchsorted(moments.tz_convert(None).to_numpy("M8[us]"), side="left")
    newest = np.concatenate([[np.datetime64("NaT", "us")], np.maximum.accumulate(_stated(items))])
    return newest[known] >= _recent_since(stamps, bars)


def _recent_since(stamps: pd.DatetimeIndex, bars: int) -> np.ndarray:
    """Stamps with no zone are taken as UTC. That only blurs what is recent, never what is known."""
    times = (stamps.tz_convert(None) if stamps.tz else stamps).to_numpy("M8[us]")
    return np.minimum(times[np.maximum(np.arange(len(times)) - bars, 0)], times - np.timedelta64(1, "D"))


def _stated(items: pd.DataFrame) -> np.ndarray:
    """A plain date stands for the end of its day."""
    return items["timestamp"].to_numpy("M8[us]") + (items["clock"].to_numpy() == "date") * _REST_OF_DAY
