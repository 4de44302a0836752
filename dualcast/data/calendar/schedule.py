"""When a series' bars fall, and when each becomes known."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, tzinfo
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from dualcast.data.calendar.daily import daily_schedule
from dualcast.data.calendar.intraday import intraday_schedule
from dualcast.data.calendar.markets import hinted_market, market_named
from dualcast.data.calendar.pattern import NO_FIT, Clues, Schedule
from dualcast.data.calendar.spacing import in_days, size_changes
from dualcast.data.stamps import DAY, instants, usual_gap
from dualcast.errors import InputError
from dualcast.forecaster import History

_DAILY_EVIDENCE = 520
_INTRADAY_EVIDENCE = 12_000  # over a week of minutes
_MOST_OF_A_DAY = 20 * 3600 * 10**6
_EASTMOST = pd.Timedelta(hours=14)


@dataclass(frozen=True)
class _Evidence:
    """All that a schedule depends on. Series that agree in it share the work."""

    stamps: bytes
    dtype: Any
    """It carries the zone, which may not be hashable itself."""
    calendar: str | None
    hint: str | None

    @property
    def zone(self) -> tzinfo | None:
        return getattr(self.dtype, "tz", None)


def all_stamps(history: History) -> pd.Index:
    """With those before its first price, where it keeps them."""
    return history.timestamps if history.all_timestamps is None else history.all_timestamps


def schedule_of(timestamps: pd.DatetimeIndex, calendar: str | None = None, item_id: str = "") -> Schedule:
    """The schedule that one series' sorted stamps follow."""
    return _infer(_evidence(timestamps, calendar, item_id))


def joined_future(histories: Sequence[History], horizon: int) -> pd.Index:
    """The stamps of the `horizon` bars after each history, end to end."""
    joined = pd.Index(np.concatenate([_after(history, horizon)[0] for history in histories]))
    zone = getattr(histories[0].timestamps, "tz", None)
    return joined.tz_localize(UTC).tz_convert(zone) if zone else joined


def future_notes(histories: Sequence[History], horizon: int) -> list[str]:
    """Each doubt about those stamps, once."""
    return list(dict.fromkeys(filter(None, (_after(history, horizon)[1] for history in histories))))


def _after(history: History, horizon: int) -> tuple[np.ndarray, str | None]:
    stamps = all_stamps(history)
    if isinstance(stamps, pd.DatetimeIndex):
        return _future(_evidence(stamps, history.calendar, history.item_id), horizon)
    return stamps[-1] + usual_gap(stamps.to_numpy()) * np.arange(1, horizon + 1), None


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
    count, ticks = min(len(stamps), _DAILY_EVIDENCE), stamps.view(np.int64)
    daily = count < 2 or stamps.dtype.kind != "M" or ticks[-1] - ticks[-count] >= count * _MOST_OF_A_DAY
    return _DAILY_EVIDENCE if daily else _INTRADAY_EVIDENCE


def _evidence(stamps: pd.DatetimeIndex, calendar: str | None, item_id: str) -> _Evidence:
    values = instants(stamps).astype("M8[us]", copy=False)
    return _Evidence(values[-evidence_in(values) :].tobytes(), stamps.dtype, calendar, hinted_market(item_id))


@lru_cache(maxsize=256)
def _infer(evidence: _Evidence) -> Schedule:
    values = np.frombuffer(evidence.stamps, "M8[us]")
    values = values[max(size_changes(in_days(values)), default=0) :]
    stamps = pd.DatetimeIndex(values)
    stamps = stamps.tz_localize(UTC).tz_convert(evidence.zone) if evidence.zone else stamps
    clues = Clues(stamps, market_named(evidence.calendar) if evidence.calendar else None, evidence.hint)
    if len(values) < 2:
        return Schedule("unknown", lambda n: values[-1] + DAY * np.arange(1, n + 1), UTC, note=NO_FIT)
    gap = usual_gap(values)
    if gap.astype(np.int64) < _MOST_OF_A_DAY:
        return replace(intraday_schedule(clues, gap), intraday=True)
    return daily_schedule(clues)


@lru_cache(maxsize=256)
def _future(evidence: _Evidence, horizon: int) -> tuple[np.ndarray, str | None]:
    """Stamps, in UTC if they have a zone, and any doubt about them."""
    schedule = _infer(evidence)
    wall, note, market = schedule.following(horizon).astype("M8[us]"), schedule.note, schedule.market
    if market and wall[-1].astype("M8[D]") > market.last_known_day:
        note = f"{market.name}'s holidays are known only to {market.last_known_day}; later stamps skip none"
    if evidence.zone:
        local = pd.DatetimeIndex(wall).tz_localize(schedule.zone, ambiguous=True, nonexistent="shift_forward")
        wall = local.tz_convert(None).to_numpy()
    return wall, note
