"""Which news is known at an origin. Forecasts, training and backtests all ask here."""

from datetime import tzinfo
from typing import Any

import numpy as np
import pandas as pd

from dualcast.data.news import as_news, localise_late
from dualcast.errors import InputError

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
    clock = items["clock"].to_numpy()
    stated = items["timestamp"].dt.tz_convert(None).to_numpy("M8[us]")
    as_utc = np.where(clock == "date", stated + _REST_OF_DAY, stated)
    return np.where(clock == "exact", as_utc, np.maximum(as_utc, localise_late(as_utc, zone)))
