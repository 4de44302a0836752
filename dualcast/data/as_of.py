"""The moment up to which a forecast knows the news: from the end of its last bar until the next one ends."""

import datetime
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from dualcast.data.calendar.axis import TimeAxis
from dualcast.data.calendar.markets import Market
from dualcast.data.calendar.schedule import closed_days, moments_of, next_stamp, schedule_of
from dualcast.data.read.dates import parse_stamps
from dualcast.data.stamps import DAY, instants, usual_gap
from dualcast.errors import InputError
from dualcast.forecaster import AS_OF, Holidays


@dataclass(frozen=True)
class Origin:
    moment: pd.Timestamp
    whole_day: bool
    """A bare date. As an origin, it means that day's close."""


AsOf = str | Origin
"""One of AS_OF, or a moment that the user wrote."""

BEFORE_OPEN = np.timedelta64(30, "m")
_AROUND = 60 * DAY
"""Longer than any market has stayed closed in the years of its calendar."""


class Cutoff(NamedTuple):
    """The two moments of a `History`, in its market's time zone."""

    as_of: pd.Timestamp
    bar_end: pd.Timestamp


@lru_cache(maxsize=64)
def read_moment(text: str) -> Origin:
    if re.fullmatch(r"(19|20)\d\d-\d\d-\d\d", text):
        with suppress(ValueError):  # The usual spelling needs none of the readers' work.
            return Origin(pd.Timestamp(np.datetime64(text, "us")), True)
    parsed = parse_stamps(pd.Series([text]))
    moment = pd.Timestamp(parsed.wall[0])
    if not np.isnat(parsed.offset[0]):
        return Origin(moment.tz_localize(datetime.timezone(parsed.offset[0].item())), False)
    return Origin(moment, moment == moment.normalize() and not re.search(r":|\dT\d", text))


def parse_as_of(as_of: Any) -> AsOf:
    """None is "close". A Timestamp at midnight is that moment: only text or a date names a whole day."""
    if as_of is None or isinstance(as_of, Origin):
        return as_of or "close"
    if isinstance(as_of, datetime.date | np.datetime64) and not pd.isna(as_of):
        bare = type(as_of) is datetime.date or getattr(as_of, "dtype", None) == "M8[D]"
        return Origin(pd.Timestamp(as_of), bare)
    if (word := str(as_of).strip().lower()) in AS_OF:
        return word
    if word == "now":
        return Origin(pd.Timestamp.now(datetime.UTC), False)
    try:
        return read_moment(str(as_of))
    except InputError:
        raise InputError(
            f"cannot read as_of {str(as_of)[:60]!r}; write close, open, now, or a time like "
            "2024-07-03T09:00 or 2024-07-03T09:00-04:00"
        ) from None


class BarTimes:
    """When the bars of one dated series end, and the moments after each at which a forecast may be made.

    Each index has a moment for every bar, or for the `last` few (a count, or their stamps), in the market's
    time zone. `then` is the stamp that follows them all, where that is known better than from the calendar.
    """

    def __init__(
        self,
        stamps: pd.DatetimeIndex,
        calendar: str | None = None,
        item_id: str = "",
        holidays: Holidays = (),
        *,
        last: int | pd.DatetimeIndex = 0,
        then: pd.DatetimeIndex | None = None,
    ) -> None:
        self._whole, self._then = stamps, then
        self._stamps = stamps[-last:] if isinstance(last, int) else last
        self._calendar, self._item_id, self._holidays = calendar, item_id, holidays
        self._schedule = schedule = schedule_of(stamps, calendar, item_id)
        self.market: Market | None = schedule.market if schedule.is_certain() else None
        self.known = moments_of(self._stamps, schedule)
        """The earliest that each bar can have ended, up to which news is known by default."""

    @classmethod
    def of_last(cls, axis: TimeAxis, item_id: str) -> Self:
        """Of a window's last bar."""
        return cls(pd.DatetimeIndex(axis.whole_index), axis.calendar, item_id, axis.holidays, last=1)

    @property
    def in_doubt(self) -> bool:
        """Whether nothing but a guess says when the bars end."""
        return self.market is None and (self._stamps.tz is None or bool(self._schedule.lag))

    @cached_property
    def ends(self) -> pd.DatetimeIndex:
        """`known`, except that a day which is stamped before its close may hold the price of that close."""
        if not (self.market and self._days_have_times):
            return self.known
        closes = self.market.closes(_days(self.known))
        return self.known.where(self.known >= closes, closes)

    @cached_property
    def limits(self) -> pd.DatetimeIndex:
        """The earliest that the bar after each can end."""
        then = self._then
        if then is None:
            then = next_stamp(self._whole, self._calendar, self._item_id, self._holidays)
        known = moments_of(self._stamps[1:].append(then), self._schedule)
        if not (self.market and self._days_have_times):
            return known
        days = _days(known)
        # No price of a session is known before it opens, so such a stamp only labels the day.
        labels = known <= self.market.opens(self.market.latest_sessions(days))
        return known.where(~labels, self.market.closes(days))

    @cached_property
    def opens(self) -> pd.DatetimeIndex:
        """30 minutes before the next session, if the next bar begins with that session; else `known`."""
        market = self.market
        if market is None or market.name.startswith("24/"):
            return self.known
        days, ends = _days(self.ends), _utc(self.ends)
        sessions = market.sessions(days.min() - _AROUND, days.max() + _AROUND)
        sessions = np.setdiff1d(sessions, closed_days(market, self._holidays))
        opens = market.opens(sessions)
        following = _utc(opens).searchsorted(ends, side="right").clip(1, len(sessions) - 1)
        moments = opens[following] - BEFORE_OPEN
        rests = (ends < _utc(moments)) & (_utc(moments) < _utc(self.limits))
        if self._schedule.intraday:
            bar = usual_gap(instants(self._whole)[-64:])
            rests &= (ends + bar >= _utc(market.closes(sessions[following - 1]))) & (
                days < sessions[following]
            )
        return moments.where(rests, self.known)

    def as_of(self, word: str) -> pd.DatetimeIndex:
        """For "close" or "open"."""
        return self.opens if word == "open" else self.known

    def at(self, bar: int, as_of: AsOf = "close") -> Cutoff:
        """The moments of a forecast from one bar. An InputError says why a written moment does not fit."""
        moment = self.as_of(as_of)[bar] if isinstance(as_of, str) else self._written(bar, as_of)
        return Cutoff(moment, self.ends[bar])

    def _written(self, bar: int, as_of: Origin) -> pd.Timestamp:
        if self.in_doubt:
            raise InputError("as_of needs its market's hours, which are in doubt; name it with --calendar")
        end, limit = self.known[bar], self.limits[bar]
        moment = self._on_own_clock(as_of.moment)
        if as_of.whole_day and moment < limit:
            midnight = self._on_own_clock(as_of.moment + DAY)
            moment = midnight if midnight < limit else max(moment, self.opens[bar])
        said = f"as_of, {moment_text(moment)},"
        if moment < end:
            raise InputError(
                f"{said} is before its last bar's end, {moment_text(end)}; "
                "--origin forecasts from an earlier bar"
            )
        if moment >= limit:
            raise InputError(
                f"{said} is not before its next bar's end, {moment_text(limit)}, so the news could tell that "
                "bar's price; give an earlier moment or later prices"
            )
        return moment

    def _on_own_clock(self, moment: pd.Timestamp) -> pd.Timestamp:
        """A reading that a change of the clocks repeats or skips takes the earlier meaning."""
        zone, moment = self.known.tz, moment.as_unit("us")
        if moment.tz:
            return moment.tz_convert(zone)
        return moment.tz_localize(zone, ambiguous=True, nonexistent="shift_backward")

    @property
    def _days_have_times(self) -> bool:
        schedule, stamps = self._schedule, self._stamps
        return not (schedule.intraday or schedule.lag) and bool(stamps.tz or not stamps.is_normalized)


def moment_text(moment: pd.Timestamp) -> str:
    """As `--as-of` takes it."""
    return str(moment.isoformat(timespec="seconds" if moment.second else "minutes"))


def _utc(moments: pd.DatetimeIndex) -> np.ndarray:
    return instants(moments).astype("M8[us]", copy=False)


def _days(moments: pd.DatetimeIndex) -> np.ndarray:
    return moments.tz_localize(None).to_numpy("M8[D]")
