"""Which bars of a series an origin lets a forecast see."""

import datetime
import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dualcast.data.as_of import Origin, read_moment
from dualcast.data.calendar.days import Schedule
from dualcast.data.calendar.markets import hinted_market
from dualcast.data.calendar.schedule import evidence_at, evidence_in, schedule_of
from dualcast.data.calendar.spacing import LONGEST_CLOSURE, as_axis
from dualcast.data.calendar.spacing import MICROSECONDS_A_DAY as _DAY
from dualcast.data.panel import Panel
from dualcast.data.stamps import DAY, instants, usual_gap
from dualcast.display import terminal_text
from dualcast.errors import InputError
from dualcast.grammar import MIN_PRICES
from dualcast.ops.backends import native


def parse_origin(origin: Any, stamps: np.ndarray, zone: datetime.tzinfo | None) -> Origin | int:
    """An origin for prices with these stamps: a step if they are numbered."""
    if stamps.dtype.kind != "M":
        if not re.fullmatch(r"-?\d+", str(origin).strip()):
            raise InputError(
                f"the prices have no dates, so the origin must be a step's number, not {origin!r}"
            )
        return int(origin)
    if isinstance(origin, datetime.date | np.datetime64) and not pd.isna(origin):
        moment = pd.Timestamp(origin)
        # pandas holds a day's bar as its midnight.
        names_a_day = moment == moment.normalize() and zone is None and _are_dates(stamps)
        bare = type(origin) is datetime.date or getattr(origin, "dtype", None) == "M8[D]"
        return Origin(moment.tz_localize(None), True) if names_a_day or bare else Origin(moment, False)
    try:
        return read_moment(str(origin))
    except InputError:
        raise InputError(
            f"cannot read the origin {str(origin)!r}; write it like 2024-07-03 or 2024-07-03T15:30"
        ) from None


class Cut(NamedTuple):
    """The series of a panel that can be forecast from an origin."""

    series: np.ndarray
    ends: np.ndarray
    """The row of the panel's columns after each one's last bar."""
    failures: dict[str, str]
    """Those that are then too short, or have ended."""
    notes: list[str]


def cut_at(origin: Any, panel: Panel, calendar: str | None) -> Cut:
    """With no origin, each series is forecast from its newest bar."""
    cutter = None if origin is None else Cutter(origin, panel, calendar)
    series, ends = np.arange(len(panel.ids)), cutter.ends() if cutter else panel.ends
    counts, failures = ends - panel.offsets[:-1], {}
    if min(counts.tolist(), default=MIN_PRICES) < MIN_PRICES:
        short = counts < MIN_PRICES
        until = "" if origin is None else " up to the origin"
        for row in series[short]:
            failures[panel.ids[row]] = (
                f"it has {counts[row]} prices{until}, and a forecast needs {MIN_PRICES}"
            )
        series, ends = series[~short], ends[~short]

    def last_bar(row: int) -> str:
        return panel.track(series[row], ends[row]).when(int(counts[series[row]]) - 1)

    if cutter:
        ended = _ended_by(panel, series, ends, cutter.near)
        for row in ended:
            failures[panel.ids[series[row]]] = (
                f"its last price is at {last_bar(row)}, long before the origin; "
                f"--origin {last_bar(row)} forecasts from there"
            )
        if len(ended):
            series, ends = np.delete(series, ended), np.delete(ends, ended)
        return Cut(series, ends, failures, cutter.notes)
    if len(series) < 2 or panel.stamps.dtype.kind != "M":
        return Cut(series, ends, failures, [])
    ended = _ended_by(panel, series, ends, panel.ticks[ends - 1].max())
    named = ", ".join(f"{terminal_text(panel.ids[series[row]])} ({last_bar(row)})" for row in ended[:5])
    note = (
        f"series that ended long before the others are forecast from their own last bars: "
        f"{named}{f' and {len(ended) - 5:,} more' * (len(ended) > 5)}; --origin leaves them out"
    )
    return Cut(series, ends, failures, [note] * bool(named))


class Cutter:
    """Counts each series' bars up to one origin. A bar is seen once it ends, or if it is named."""

    def __init__(self, origin: Any, panel: Panel, calendar: str | None) -> None:
        self._panel, self._calendar, self._zone = panel, calendar, getattr(panel.dtype, "tz", None)
        self._origin = parse_origin(origin, panel.stamps[: panel.offsets[1]], self._zone)
        self.notes: list[str] = []
        self.near: int = (
            int(self._origin.moment.to_datetime64().astype("M8[us]").astype(np.int64))
            if isinstance(self._origin, Origin)
            else self._origin
        )
        """The origin as a step, or in microseconds to within a day."""

    def ends(self) -> np.ndarray:
        """For each series, the row of the panel's columns after the last bar that is seen."""
        panel, origin = self._panel, self._origin
        ticks, floors = panel.ticks, panel.offsets[:-1]
        if not isinstance(origin, Origin):
            return panel.rows_from(origin + 1)
        settled, possible = panel.rows_from(self.near - 2 * _DAY), panel.rows_from(self.near + 3 * _DAY)
        firsts = np.maximum(settled - evidence_at(panel.stamps, floors, settled), floors)
        hints = list(map(hash, map(hinted_market, panel.ids)))
        groups, leaders = native().group_runs(ticks, firsts, possible, hints)
        counts = [
            self._count(panel.stamps[firsts[at] : possible[at]], origin, panel.ids[at]) for at in leaders
        ]
        return firsts + np.array(counts)[groups]

    def _count(self, stamps: np.ndarray, origin: Origin, item_id: str) -> int:
        dates = self._zone is None and _are_dates(stamps)
        if dates and origin.whole_day:
            count = int(stamps.view(np.int64).searchsorted(self.near, side="right"))
        elif dates:
            count = self._days(self._index(stamps), origin, item_id)
        elif origin.whole_day:
            count = self._until_midnight(self._index(stamps), origin.moment, item_id)
        else:
            count = self._until_moment(self._index(stamps), origin.moment, item_id)
        return count - self._period_is_open(stamps[:count], origin.moment)

    def _index(self, stamps: np.ndarray) -> Any:
        return as_axis(stamps, self._zone)

    def _days(self, dates: pd.DatetimeIndex, origin: Origin, item_id: str) -> int:
        day = origin.moment.tz_localize(None).to_datetime64().astype("M8[D]")
        # Zones differ by up to a day, so the bars of three dates are in question.
        settled, possible = instants(dates).searchsorted([day - DAY, day + 2 * DAY])
        if settled == possible or settled < 2:
            return int(settled)
        schedule, days = schedule_of(dates[:settled], self._calendar, item_id), dates[settled:possible]
        if schedule.market and schedule.is_certain():
            closes = schedule.market.closes(days.to_numpy("M8[D]"))
            closes = closes if origin.moment.tz else closes.tz_localize(None)
        else:
            closes = (days + DAY).tz_localize("UTC" if origin.moment.tz else None)
        return int(settled + (closes <= origin.moment).sum())

    def _until_midnight(self, stamps: pd.DatetimeIndex, day: pd.Timestamp, item_id: str) -> int:
        """The day is the market's: Sydney's next session opens before midnight in UTC."""
        zone, end = stamps.tz, day + DAY
        if (earlier := stamps.searchsorted(day.tz_localize("UTC" if zone else None))) > 1:
            schedule = schedule_of(stamps[:earlier], self._calendar, item_id)
            zone = schedule.market.zone if zone and schedule.market else zone
            end = end if schedule.intraday else end - schedule.lag
        return int(stamps.searchsorted(_localised(end, zone)))

    def _until_moment(self, stamps: pd.DatetimeIndex, moment: pd.Timestamp, item_id: str) -> int:
        if moment.tz and not stamps.tz:
            earlier = stamps[: stamps.searchsorted(moment.tz_convert(None) - pd.Timedelta(hours=12))]
            schedule = schedule_of(earlier, self._calendar, item_id) if len(earlier) > 1 else None
            if not (schedule and schedule.market and schedule.is_certain()):
                raise InputError(
                    "the origin has a time zone and the prices have none; give theirs with --timezone"
                )
            moment = moment.tz_convert(schedule.market.zone).tz_localize(None)
        moment = (moment if moment.tz else _localised(moment, stamps.tz)).as_unit("us")
        count = int(stamps.searchsorted(moment, side="right"))
        if count < 2:
            return count
        schedule, last = schedule_of(stamps[:count], self._calendar, item_id), stamps[count - 1]
        # An evening's stamp is also the end of the day before, which is the safer reading.
        if last == moment and schedule.lag < DAY:
            return count
        return count - int(self._end_of(last, schedule) > moment)

    def _end_of(self, last: pd.Timestamp, schedule: Schedule) -> pd.Timestamp:
        """Some feeds stamp a day's bar with the open, or with local midnight in UTC."""
        if schedule.intraday or schedule.lag:
            return last + schedule.lag
        if schedule.market is None:
            return last if last.hour >= 12 else last.normalize() + DAY
        local = last.tz_convert(schedule.market.zone) if last.tz else last
        close = schedule.market.closes(np.array([local.date()], "M8[D]"))[0]
        return close if last.tz else close.tz_localize(None)

    def _period_is_open(self, values: np.ndarray, moment: pd.Timestamp) -> bool:
        """A week or month that is stamped at its start may hold a price from after the origin."""
        recent = values[-8:]
        if len(recent) < 8 or recent[-1] - recent[0] < 45 * DAY or (gap := usual_gap(recent) // DAY) < 6:
            return False
        stamps = self._index(recent)
        last, day = stamps[-1].tz_localize(None).normalize(), moment.tz_localize(None).normalize()
        if gap >= 28 and last.day <= 4:
            end = last + pd.offsets.MonthEnd(round(gap / 30.4))
        elif last.day_of_week in (6, 0) or stamps[-2].day_of_week in (6, 0):
            end = last + (gap - 1) * DAY if gap < 28 else last
        else:
            return False
        if last < day < end:
            self.notes = [f"the bar stamped {last.date()} may end after the origin and is not used"]
        return last < day < end


def _ended_by(panel: Panel, series: np.ndarray, ends: np.ndarray, moment: int) -> np.ndarray:
    """The places of those whose last bar lies long before a moment.

    A series may rest over a market's longest holidays, unless its bars show that it never rests.
    """
    ticks, day = panel.ticks, _DAY if panel.stamps.dtype.kind == "M" else 1
    idle = (float(moment) - ticks[ends - 1]) / day
    if not len(rows := (idle > 2).nonzero()[0]):
        return rows
    floors, ends = panel.offsets[series[rows]], ends[rows]
    gaps = np.diff(ticks[ends[:, None] + np.arange(-MIN_PRICES, 0)]) / day
    ended = idle[rows] > np.maximum(LONGEST_CLOSURE, 4 * np.median(gaps, axis=1))
    for at in np.flatnonzero(~ended & (gaps.max(axis=1) < 0.8)):
        stamps = panel.stamps[floors[at] : ends[at]]
        own = np.diff(stamps[-evidence_in(stamps) :].view(np.int64)) / day
        ended[at] = own.max() < 0.8 and own.sum() > 7
    return rows[ended]


def _are_dates(stamps: np.ndarray) -> bool:
    return not (stamps[-50:].view(np.int64) % _DAY).any()


def _localised(wall: pd.Timestamp, zone: datetime.tzinfo | None) -> pd.Timestamp:
    return wall.tz_localize(zone, ambiguous=True, nonexistent="shift_forward")
