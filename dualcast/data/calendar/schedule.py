"""When a series' bars fall, and when each becomes known."""

from dataclasses import replace
from datetime import UTC, tzinfo
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from dualcast.data.calendar.days import NO_FIT, Clues, Schedule, daily_schedule
from dualcast.data.calendar.intraday import intraday_schedule
from dualcast.data.calendar.markets import Market, hinted_market, market_named
from dualcast.data.calendar.spacing import as_axis, bar_size, in_days, size_changes
from dualcast.data.stamps import DAY, instants
from dualcast.errors import InputError
from dualcast.forecaster import History, Holidays

DAILY_EVIDENCE = 520
INTRADAY_EVIDENCE = 12_000  # over a week of minutes
_MOST_OF_A_DAY = 20 * 3600 * 10**6
_EASTMOST = pd.Timedelta(hours=14)


class Evidence(NamedTuple):
    """All that a schedule depends on. Series that agree in it share the work."""

    stamps: bytes
    dtype: Any
    """It carries the zone, which may not be hashable itself."""
    calendar: str | None
    hint: str | None

    @classmethod
    def of(cls, stamps: np.ndarray, dtype: Any, calendar: str | None, hint: str | None) -> Self:
        return cls(stamps[-evidence_in(stamps) :].tobytes(), dtype, calendar, hint)

    @property
    def zone(self) -> tzinfo | None:
        return getattr(self.dtype, "tz", None)


def all_stamps(history: History) -> pd.Index:
    """With those before its first price, where it keeps them."""
    return history.timestamps if history.all_timestamps is None else history.all_timestamps


def schedule_of(timestamps: pd.DatetimeIndex, calendar: str | None = None, item_id: str = "") -> Schedule:
    """The schedule that one series' sorted stamps follow."""
    return infer(_evidence(timestamps, calendar, item_id))


def next_stamp(
    stamps: pd.DatetimeIndex, calendar: str | None, item_id: str, holidays: Holidays
) -> pd.DatetimeIndex:
    return as_axis(future_of(_evidence(stamps, calendar, item_id), holidays, 1)[0], stamps.tz)


def closed_days(market: Market | None, holidays: Holidays) -> np.ndarray:
    """Those of the user's holidays that a market keeps."""
    codes = ("",) if market is None else ("24/7",) if market.name == "24/7" else ("", market.name)
    return np.array([day for code, day in holidays if code in codes], "M8[D]")


def known_at(timestamps: pd.Index, calendar: str | None = None, item_id: str = "") -> pd.DatetimeIndex:
    """The moment at which each bar of one series is known, in its market's time zone.

    News must precede that moment, so where the market is in doubt it is the earliest that any could give.
    """
    if not isinstance(timestamps, pd.DatetimeIndex):
        raise InputError("news can be matched only to prices that have dates")
    return moments_of(timestamps, schedule_of(timestamps, calendar, item_id))


def moments_of(stamps: pd.DatetimeIndex, schedule: Schedule) -> pd.DatetimeIndex:
    market = schedule.market if schedule.is_certain() else None
    if stamps.tz:
        return (stamps + schedule.lag).tz_convert(market.zone) if market else stamps
    if schedule.intraday or not stamps.is_normalized:
        if market is None:
            return (stamps - _EASTMOST).tz_localize(UTC)
        return (stamps + schedule.lag).tz_localize(market.zone, ambiguous=True, nonexistent="shift_backward")
    days = stamps.to_numpy("M8[D]")
    if market is None:
        # No exchange closes before its date begins in UTC, and a weekend's price may be Friday's.
        return pd.DatetimeIndex(np.busday_offset(days, 0, roll="backward").astype("M8[us]"), tz=UTC)
    return market.closes(days)


def evidence_in(stamps: np.ndarray) -> int:
    """How many of a series' latest stamps its schedule is inferred from."""
    count = min(len(stamps), DAILY_EVIDENCE)
    if count < 2 or stamps.dtype.kind != "M":
        return DAILY_EVIDENCE
    ticks = stamps.view(np.int64)
    daily = ticks.item(-1) - ticks.item(-count) >= (count - 1) * _MOST_OF_A_DAY
    return DAILY_EVIDENCE if daily else INTRADAY_EVIDENCE


def evidence_at(stamps: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """`evidence_in` each run of a flat column."""
    if len(ends) == 1:
        return np.array([evidence_in(stamps[starts.item() : ends.item()])])
    if stamps.dtype.kind != "M":
        return np.full(len(ends), DAILY_EVIDENCE)
    ticks, lasts = stamps.view(np.int64), ends - 1
    gaps = np.minimum(lasts - starts, DAILY_EVIDENCE - 1)
    daily = ticks[lasts] - ticks[lasts - np.maximum(gaps, 0)] >= gaps * _MOST_OF_A_DAY
    return np.where(daily, DAILY_EVIDENCE, INTRADAY_EVIDENCE)


def _evidence(stamps: pd.DatetimeIndex, calendar: str | None, item_id: str) -> Evidence:
    values = instants(stamps).astype("M8[us]", copy=False)
    return Evidence.of(values, stamps.dtype, calendar, hinted_market(item_id))


@lru_cache(maxsize=256)
def infer(evidence: Evidence) -> Schedule:
    values = np.frombuffer(evidence.stamps, "M8[us]")
    values = values[max(size_changes(in_days(values)), default=0) :]
    named = market_named(evidence.calendar) if evidence.calendar else None
    clues = Clues(values, evidence.zone, named, evidence.hint)
    if len(values) < 2:
        return Schedule("unknown", lambda n, _: values[-1] + DAY * np.arange(1, n + 1), UTC, note=NO_FIT)
    gap = bar_size(values)
    if gap.astype(np.int64) < _MOST_OF_A_DAY:
        return replace(intraday_schedule(clues, gap), intraday=True)
    return daily_schedule(clues)


@lru_cache(maxsize=256)
def future_of(evidence: Evidence, holidays: Holidays, horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """The coming stamps as `instants` gives them, and as the schedule's clock reads."""
    schedule = infer(evidence)
    wall = schedule.following(horizon, closed_days(schedule.market, holidays)).astype("M8[us]")
    if not evidence.zone:
        return wall, wall
    local = pd.DatetimeIndex(wall).tz_localize(schedule.zone, ambiguous=True, nonexistent="shift_forward")
    return instants(local), wall
