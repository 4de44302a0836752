"""Which news and events are known at an origin. Forecasts, training and backtests all ask here."""

from dataclasses import dataclass
from datetime import tzinfo
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dualcast.data.read.events import as_events
from dualcast.data.read.news import as_news
from dualcast.data.stamps import localise_late
from dualcast.errors import InputError
from dualcast.forecaster import History

_REST_OF_DAY = np.timedelta64(1, "D") - np.timedelta64(1, "us")


class _Timeline(NamedTuple):
    """Items in the order in which they became known. Their index is their row in the whole of the news."""

    items: pd.DataFrame
    moments: np.ndarray
    """In UTC."""

    def part(self, rows: slice) -> "_Timeline":
        return _Timeline(self.items.iloc[rows], self.moments[rows])

    def since(self, moment: np.datetime64) -> "_Timeline":
        return self.part(slice(self.moments.searchsorted(moment), None))


@dataclass(frozen=True, eq=False)
class KnownNews:
    """One series' news at an origin. The items with no ticker are shared with every other series."""

    own: _Timeline
    general: _Timeline
    mark: int | None = None
    """A hash of the items, if their index keeps hashes."""

    def __len__(self) -> int:
        return len(self.own.moments) + len(self.general.moments)

    def frame(self) -> pd.DataFrame:
        return _merged(self.own, self.general).items


class _Index:
    """The rows of a table that concern each series. A row with no id concerns them all."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame, ids = frame.reset_index(drop=True), frame["item_id"]
        general = ids.isna().to_numpy()
        self._general = self.frame if general.all() else self.frame[general]
        groups = ids.groupby(ids.str.upper()).indices
        # One take for all: each reads the whole of a column of text.
        self._own = self.frame.take(np.concatenate([np.empty(0, np.intp), *groups.values()]))
        bounds = np.cumsum([0, *map(len, groups.values())]).tolist()
        self._spans = dict(zip(groups, map(slice, bounds, bounds[1:]), strict=True))

    def concerns(self, item_id: str) -> bool:
        return item_id.upper() in self._spans or len(self._general) > 0

    def _rows(self, item_id: str | None) -> pd.DataFrame:
        return (
            self._general if item_id is None else self._own.iloc[self._spans.get(item_id.upper(), slice(0))]
        )


class EventIndex(_Index):
    def __init__(self, events: Any, calendar: str | None) -> None:
        super().__init__(as_events(events, calendar=calendar))
        self._frames: dict[str, pd.DataFrame] = {}

    def of(self, item_id: str) -> pd.DataFrame:
        """A series' events, past and to come. They hold nothing but what a schedule says beforehand."""
        if item_id not in self._frames:
            own = self._own.index[self._spans.get(item_id.upper(), slice(0))]
            self._frames[item_id] = self.frame.take(np.union1d(own, self._general.index)).reset_index(
                drop=True
            )
        return self._frames[item_id].copy()


class NewsIndex(_Index):
    """News prepared for many look-ups. After the first for a series, each is a binary search."""

    def __init__(self, news: Any, *, marked: bool = False) -> None:
        """With `marked`, what is known carries a hash, for those who store forecasts."""
        super().__init__(as_news(news))
        self._marked = marked
        self._timelines: dict[tuple[str | None, str], _Timeline] = {}
        self._shared: dict[tuple[str | None, str, int], _Timeline] = {}
        self._sums: dict[tuple[str | None, str], np.ndarray] = {}
        self._newest: dict[tuple[str | None, str], np.ndarray] = {}

    def known(self, item_id: str, moment: pd.Timestamp) -> KnownNews:
        """The items about a series, or about every series, that were public before `moment`."""
        if moment.tzinfo is None:
            raise InputError(f"the moment {moment} has no time zone; known_at gives the moment of a bar")
        parts, mark, zone = [], 0, str(moment.tzinfo)
        for name in item_id, None:
            timeline = self._timeline(name, moment.tzinfo)
            count = int(timeline.moments.searchsorted(moment.to_datetime64().astype("M8[us]")))
            if (part := self._shared.get((name, zone, count))) is None:
                part = timeline.part(slice(count))
                if name is None:
                    self._shared[name, zone, count] = part
            parts.append(part)
            mark += int(self._sums[name, zone][count]) if self._marked else 0
        return KnownNews(parts[0], parts[1], mark if self._marked else None)

    def timeline(self, item_id: str, zone: tzinfo) -> tuple[pd.DataFrame, np.ndarray]:
        """A series' items in the order in which they became known, and those moments in UTC."""
        return _merged(self._timeline(item_id, zone), self._timeline(None, zone))

    def newest(self, item_id: str, moments: pd.DatetimeIndex) -> np.ndarray:
        """For each moment, the latest date that an item known by then states; NaT if there is none."""
        utc, found = moments.tz_convert(None).to_numpy("M8[us]"), []
        for name in item_id, None:
            (items, public), key = self._timeline(name, moments.tz), (name, str(moments.tz))
            if key not in self._newest:
                self._newest[key] = np.append(
                    np.datetime64("NaT", "us"), np.maximum.accumulate(_stated(items))
                )
            found.append(self._newest[key][public.searchsorted(utc)])
        return np.fmax(*found)

    @cached_property
    def _hashes(self) -> np.ndarray:
        """In parts, since hashing turns every text into an object."""
        parts = (self.frame.iloc[at : at + 2**15] for at in range(0, len(self.frame) + 1, 2**15))
        return np.concatenate([pd.util.hash_pandas_object(part, index=False).to_numpy() for part in parts])

    def _timeline(self, item_id: str | None, zone: tzinfo) -> _Timeline:
        key = item_id, str(zone)
        if key not in self._timelines:
            items = self._rows(item_id)
            moments = _latest_reading(items, zone)
            if (moments[1:] < moments[:-1]).any():
                order = np.argsort(moments, kind="stable")
                items, moments = items.take(order), moments[order]
            self._timelines[key] = _Timeline(items, moments)
            if self._marked:
                places = 2 * np.arange(len(items), dtype=np.uint64) + np.uint64(1)
                self._sums[key] = np.append(np.uint64(0), (self._hashes[items.index] * places).cumsum())
        return self._timelines[key]


def known_news(news: NewsIndex | pd.DataFrame, item_id: str, moment: pd.Timestamp) -> pd.DataFrame:
    """The items about a series, or about every series, that were public before `moment`, oldest first.

    `moment` is in the market's time zone, as `known_at` gives it. For many origins pass a `NewsIndex`.
    """
    return (news if isinstance(news, NewsIndex) else NewsIndex(news)).known(item_id, moment).frame()


def news_since(history: History, moment: np.datetime64) -> pd.DataFrame | None:
    """A history's news, at least from `moment` in UTC on, without the cost of the older shared items."""
    if not isinstance(known := history.held_news, KnownNews):
        return history.news
    return _merged(known.own.since(moment), known.general.since(moment)).items


def timeline_of(history: History, moment: pd.Timestamp) -> tuple[pd.DataFrame, np.ndarray]:
    """`NewsIndex.timeline` of a history's news: all its own items, and the shared ones from `moment` on."""
    if not isinstance(known := history.held_news, KnownNews):
        return NewsIndex(history.news).timeline(history.item_id, moment.tzinfo)
    return _merged(known.own, known.general.since(moment.to_datetime64()))


def recent_news(history: History, bars: int) -> pd.DataFrame | None:
    """The known items dated within a history's last `bars` bars, or its last day if that is longer."""
    if history.held_news is None or not isinstance(history.timestamps, pd.DatetimeIndex):
        return None
    since = _recent_since(history.timestamps[-1 - bars :], bars)[-1]
    items = news_since(history, since)
    return None if items is None else items[_stated(items) >= since]


def has_recent_news(
    news: NewsIndex, item_id: str, stamps: pd.DatetimeIndex, moments: pd.DatetimeIndex, bars: int
) -> np.ndarray:
    """For each bar of a series, known at `moments`, whether `recent_news` would find anything."""
    return news.newest(item_id, moments) >= _recent_since(stamps, bars)


def _merged(own: _Timeline, general: _Timeline) -> _Timeline:
    """A copy, numbered from 0. Of items known at one moment, the earlier in the news comes first."""
    if not (len(own.moments) and len(general.moments)):
        items, moments = general if len(general.moments) else own
        return _Timeline(items.copy().reset_index(drop=True), moments)
    items, moments = pd.concat([own.items, general.items]), np.append(own.moments, general.moments)
    order = np.lexsort((items.index, moments))
    return _Timeline(items.take(order).reset_index(drop=True), moments[order])


def _latest_reading(items: pd.DataFrame, zone: tzinfo) -> np.ndarray:
    """A date counts from its end, and a time with no zone as UTC or the market's, whichever is later."""
    exact, as_utc = (items["clock"] == "exact").to_numpy(), _stated(items)
    return np.where(exact, as_utc, np.maximum(as_utc, localise_late(as_utc, zone)))


def _recent_since(stamps: pd.DatetimeIndex, bars: int) -> np.ndarray:
    """Stamps with no zone are taken as UTC. That only blurs what is recent, never what is known."""
    times = (stamps.tz_convert(None) if stamps.tz else stamps).to_numpy("M8[us]")
    return np.minimum(times[np.maximum(np.arange(len(times)) - bars, 0)], times - np.timedelta64(1, "D"))


def _stated(items: pd.DataFrame) -> np.ndarray:
    """A plain date stands for the end of its day."""
    return items["timestamp"].to_numpy("M8[us]") + (items["clock"] == "date").to_numpy() * _REST_OF_DAY
