"""A time axis: some stamps up to an origin, and all that follows from them. Equal windows share one."""

from datetime import tzinfo
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dualcast.data.calendar.days import CONVINCING, NO_FIT, Schedule, allowed_strays
from dualcast.data.calendar.markets import Market, candidates, market_named
from dualcast.data.calendar.schedule import DAILY_EVIDENCE, Evidence, closed_days, future_of, infer
from dualcast.data.calendar.spacing import MICROSECONDS_A_DAY, as_axis, bar_size, is_even, size_changes
from dualcast.data.stamps import instants
from dualcast.forecaster import Holidays
from dualcast.grammar import MAX_HORIZON, MIN_PRICES

_DATES = np.dtype("M8[us]")
_SPAN = np.datetime64("1952-01-01"), np.datetime64("2048-12-31")


class SessionRun(NamedTuple):
    """Stamps that are sessions of the market which is tried first, or with None weekdays, as most daily are.

    All about them then comes from that market's own tables, and nothing has to be inferred.
    """

    market: Market | None
    stop: int
    """The place of the next session in `session_stamps`."""
    unbroken: bool = True
    """Whether no session is missing."""


class TimeAxis(NamedTuple):
    """Stamps are held as bytes, so that an axis is a key, and cannot lead back to later bars."""

    recent: bytes
    """The stamps of the window's bars."""
    whole: bytes
    """With earlier ones too, from which the schedule is inferred."""
    dtype: Any
    calendar: str | None
    hint: str | None
    """The market that the series' id suggests."""
    holidays: Holidays
    run: SessionRun | None

    @classmethod
    def of(
        cls,
        recent: bytes,
        whole: bytes,
        dtype: Any,
        calendar: str | None,
        hint: str | None,
        holidays: Holidays,
    ) -> "TimeAxis":
        run = _session_run(whole, calendar, hint) if dtype == _DATES and not holidays else None
        if run and not whole.endswith(recent):
            shared = np.isin(np.frombuffer(recent, np.int64), np.frombuffer(whole, np.int64)).all()
            run = _broken(run) if shared and whole.endswith(recent[-8:]) else None
        return cls(recent, whole, dtype, calendar, hint, holidays, run)

    @classmethod
    def of_index(cls, recent: pd.Index, whole: pd.Index | None, *clues: Any) -> "TimeAxis":
        def normal(stamps: pd.Index) -> pd.Index:
            if isinstance(stamps, pd.DatetimeIndex):
                return stamps if stamps.unit == "us" else stamps.as_unit("us")
            return stamps.astype(np.int64) if stamps.dtype.kind in "iu" else pd.RangeIndex(len(stamps))

        recent, whole = normal(recent), normal(recent if whole is None else whole)
        return cls.of(instants(recent).tobytes(), instants(whole).tobytes(), recent.dtype, *clues)

    @property
    def zone(self) -> tzinfo | None:
        return getattr(self.dtype, "tz", None)

    @property
    def dated(self) -> bool:
        return bool(self.dtype.kind == "M")

    @property
    def stamps(self) -> np.ndarray:
        return np.frombuffer(self.recent, self.dtype.base)

    @property
    def whole_stamps(self) -> np.ndarray:
        return np.frombuffer(self.whole, self.dtype.base)

    @property
    def index(self) -> pd.Index:  # type: ignore[override]
        return as_axis(self.stamps, self.zone)

    @property
    def whole_index(self) -> pd.Index:
        return as_axis(self.whole_stamps, self.zone)

    @property
    def schedule(self) -> Schedule:
        return infer(self._evidence)

    def is_even(self, bars: int) -> bool:
        """Of the last so many."""
        return bool(self.run and self.run.unbroken) or is_even(self.whole_stamps[-bars:])

    def future(self, horizon: int) -> np.ndarray:
        """The coming stamps, as `instants` gives them."""
        if self.run and horizon <= MAX_HORIZON:
            return session_stamps(self.run.market)[self.run.stop : self.run.stop + horizon]
        if self.dated:
            return future_of(self._evidence, self.holidays, max(horizon, MAX_HORIZON))[0][:horizon]
        steps = self.whole_stamps
        return steps[-1] + bar_size(steps) * np.arange(1, horizon + 1)

    def notes(self, horizon: int) -> list[str]:
        """Any doubts about those."""
        if not self.dated:
            return []
        if self.run:
            market, wall = self.run.market, self.future(horizon)
            note = None if market else NO_FIT
        else:
            market, note = (schedule := self.schedule).market, schedule.note
            wall = future_of(self._evidence, self.holidays, max(horizon, MAX_HORIZON))[1]
        notes = [note] if note else []
        if market is not None:
            given = {day.year for day in closed_days(market, self.holidays).tolist()} if self.holidays else ()
            for year in range(wall.item(0).year, wall.item(horizon - 1).year + 1):
                if year not in given and not market.knows(year):
                    remedy = "list them with --holidays FILE"
                    lack = f"the calendar {market.name} lacks holidays of {year}"
                    return [*notes, f"{lack}, so some stamps may fall on them; {remedy}"]
        return notes

    @property
    def _evidence(self) -> Evidence:
        return Evidence.of(self.whole_stamps, self.dtype, self.calendar, self.hint)


@cache
def session_stamps(market: Market | None) -> np.ndarray:
    """A market's sessions, or every weekday, since any closure so long that the checks would look at it."""
    days = market.sessions(*_SPAN) if market else np.arange(*_SPAN)[np.is_busday(np.arange(*_SPAN))]
    stamps = days.astype(_DATES)
    while len(stamps) > MAX_HORIZON and not is_even(stamps):
        stamps = stamps[MAX_HORIZON:]
    stamps.flags.writeable = False
    return stamps


@cache
def _first_market(calendar: str | None, hint: str | None) -> tuple[Market | None, bool]:
    """The market that is tried first, and whether something besides the stamps points to it."""
    return (market_named(calendar), True) if calendar else next(candidates(hint, None), (None, False))


@cache
def _session_ticks(market: Market | None) -> tuple[np.ndarray, bytes]:
    return session_stamps(market).view(np.int64), session_stamps(market).tobytes()


def _session_run(stamps: bytes, calendar: str | None, hint: str | None) -> SessionRun | None:
    """None unless `daily_schedule` is sure to agree."""
    count, last = len(stamps) // 8, int.from_bytes(stamps[-8:], "little", signed=True)
    if count < MIN_PRICES or (last | int.from_bytes(stamps[-16:-8], "little", signed=True)) % 2**13:
        return None  # Every midnight is a multiple of that, and few other times are.
    market, pointed_to = _first_market(calendar, hint)
    if market is None or market.name == "24/7":
        return None

    def stop_in(market: Market | None, recent: int) -> int:
        ticks, sessions = _session_ticks(market)
        stop = int(ticks.searchsorted(last)) + 1
        fits = recent <= stop < len(ticks) - MAX_HORIZON
        return stop if fits and sessions.endswith(stamps[-8 * recent :], 0, 8 * stop) else 0

    seen = min(count, DAILY_EVIDENCE)
    if pointed_to or not stop_in(None, seen):
        if stop := stop_in(market, count):
            return SessionRun(market, stop)
        return _with_halts(np.frombuffer(stamps, np.int64), market, pointed_to)
    # With no holiday to go by, the likeliest market is assumed unless it has one among these days.
    first, past = _session_ticks(market)[0].searchsorted([np.frombuffer(stamps, np.int64)[-seen], last + 1])
    if first and seen - (past - first) > allowed_strays(seen) and (stop := stop_in(None, count)):
        return SessionRun(None, stop)
    return None


def _with_halts(stamps: np.ndarray, market: Market, pointed_to: bool) -> SessionRun | None:
    ticks, recent = _session_ticks(market)[0], stamps[-DAILY_EVIDENCE:]
    stop = int(ticks.searchsorted(stamps[-1])) + 1
    span = ticks[max(stop - len(stamps) - len(recent) // 8, 0) : stop]
    if stop >= len(ticks) - MAX_HORIZON or not np.array_equal(
        span.take(span.searchsorted(stamps), mode="clip"), stamps
    ):
        return None
    weekdays = np.diff(_session_ticks(None)[0].searchsorted([recent[0], recent[-1] + 1]))[0]
    convinces = pointed_to or weekdays - (stop - ticks.searchsorted(recent[0])) >= CONVINCING
    daily = 2 * np.count_nonzero(recent[1:] - recent[:-1] == MICROSECONDS_A_DAY) > len(recent)
    steady = convinces and daily and not size_changes((recent - recent[0]) / MICROSECONDS_A_DAY)
    return _broken(SessionRun(market, stop)) if steady else None


def _broken(run: SessionRun) -> SessionRun | None:
    """In a year whose holidays the calendar lacks, a missing day is no halt."""
    year = session_stamps(run.market).item(run.stop - 1).year
    return run._replace(unbroken=False) if run.market and run.market.knows(year) else None
