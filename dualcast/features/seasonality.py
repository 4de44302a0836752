"""How far each bar is expected to move, beside an ordinary one, from what is known beforehand.

A return's factor is a prior from the stamps alone, times what the series' own past adds, raised by any event.
The prior is worked out here, once for a time axis, and the rest in csrc/seasonality.cpp. Arrays run over the
returns that are read and then over `MAX_HORIZON` coming ones, so that the horizon asked for changes nothing.
Times are whole microseconds on the market's clock. docs/seasonality.md has the method.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from dualcast.data.calendar.axis import TimeAxis, session_stamps
from dualcast.data.calendar.days import weekday
from dualcast.data.calendar.markets import Market
from dualcast.data.calendar.schedule import DAILY_EVIDENCE, evidence_in
from dualcast.data.calendar.spacing import bar_size, wall_clock
from dualcast.data.event_columns import EventColumns
from dualcast.data.panel import Windows
from dualcast.data.stamps import DAY
from dualcast.forecaster import History, Holidays
from dualcast.grammar import MAX_HORIZON
from dualcast.ops.backends import native, thread_count
from dualcast.seasonality_config import SeasonalityConfig

CONTEXT = SeasonalityConfig.context

_MINUTE = 60_000_000
_DAY = 1440 * _MINUTE
_NONE = np.empty(0, np.int64)
_default_config = cache(SeasonalityConfig)


def bar_scales(
    histories: Sequence[History], past: int, horizon: int, config: SeasonalityConfig | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """A table of factors [row, past + horizon], and each window's row of it.

    The first `past` columns end with a window's last return, and hold 1 where it is shorter. Windows whose
    factors follow from their stamps alone share a row.
    """
    windows = Windows.of(histories)
    return _scales(windows, EventColumns.of(windows), past, horizon, config)[:2]


def series_scales(history: History, config: SeasonalityConfig | None = None) -> np.ndarray:
    """The factors of all of a series' returns, for training. Only events' sizes keep to what came before."""
    table, rows = bar_scales([history], len(history.close) - 1, 0, config)
    return table[rows[0]]


def event_returns(
    windows: Windows, past: int, horizon: int, config: SeasonalityConfig | None = None
) -> np.ndarray:
    """[window, past + horizon]: whether an event falls, or may fall, on each return of `bar_scales`."""
    falls = np.zeros((len(windows), past + horizon), bool)
    for rows, own in (
        _scales(windows, EventColumns.of(windows), past, horizon, config)[2] if windows.events else ()
    ):
        falls[rows] = own
    return falls


def event_bars(history: History, horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """The same for each of one history's bars, and for each coming one."""
    (falls,) = event_returns(Windows.of([history]), count := len(history.close), horizon)
    return falls[:count], falls[count:]


def own_event_factors(windows: Windows, horizon: int, config: SeasonalityConfig | None = None) -> np.ndarray:
    """[window, step]: how much wider a series' own events make each bar, beyond those that all share."""
    factors, events = np.ones((len(windows), horizon)), EventColumns.of(windows)
    table, rows, falls = (
        _scales(windows, events, 0, horizon, config) if windows.events else (factors, _NONE, [])
    )
    if any(own.any() for _, own in falls):
        usual, places, _ = _scales(windows, events.shared(), 0, horizon, config)
        for some, own in falls:
            factors[some] = np.where(own, np.maximum(table[rows[some]] / usual[places[some]], 1), 1)
    return factors


def prices_read(stamps: np.ndarray, with_events: bool, config: SeasonalityConfig | None = None) -> int:
    """The most prices that the factors of a series with these stamps depend on."""
    evidence, config = evidence_in(stamps), config or _default_config()
    return config.context if evidence > DAILY_EVIDENCE else config.daily_context if with_events else evidence


def _scales(
    windows: Windows, events: EventColumns, past: int, horizon: int, config: SeasonalityConfig | None
) -> tuple[np.ndarray, np.ndarray, list[tuple[np.ndarray, np.ndarray]]]:
    """`bar_scales`, and some rows of `event_returns` with their windows."""
    config, shared = config or _default_config(), np.ones((len(windows.axes), past + horizon))
    tables, rows, falls, groups = [shared], windows.axis_of.copy(), [], None
    sessions: dict[Market | None, _Sessions] = {}
    for number, axis in enumerate(windows.axes):
        bars = len(axis.recent) // 8
        if axis.run and not windows.events:
            (market, stop, _), known = axis.run, min(bars - 1, past)
            own = sessions.get(market) or sessions.setdefault(market, _sessions(market, config))
            shared[number, past - known : past] = own.behind(axis, known, config)
            shared[number, past:] = own.coming[stop - 1 : stop - 1 + horizon]
            continue
        groups = groups or windows.rows_by_axis()
        for with_events in (False, True) if axis.dated and bars > 1 else ():
            if not len(members := groups[number][events.given[groups[number]] == with_events]):
                continue
            count = min(max(prices_read(axis.whole_stamps, with_events, config), past + 1), bars) - 1
            prior, known = _prior(axis, count + 1, config), min(count, past)
            if not (with_events or len(prior.slots)):
                shared[number, past - known :] = prior.scales[count - known : count + horizon]
                continue
            table, hit = native().seasonal_scales(
                windows.close,
                windows.ends,
                members,
                prior,
                events,
                config,
                count,
                past,
                horizon,
                thread_count(),
            )
            rows[members] = sum(map(len, tables)) + np.arange(len(members))
            tables.append(table)
            falls.append((members, hit))
    return np.concatenate(tables) if falls else shared, rows, falls


class _Prior(NamedTuple):
    """What the stamps alone say."""

    ends: np.ndarray
    """Of each price's bar. A daily or slower one ends with its last day."""
    scales: np.ndarray
    per_day: float
    slots: np.ndarray = _NONE
    """Each return's kind of bar, such as its time of day, where those are estimated. Neighbours adjoin."""
    apart: np.ndarray = _NONE
    """Whether each slot may be unlike its neighbours."""
    kernel: np.ndarray = np.ones(1)
    cycle: int = 0
    """The bars over which local volatility is taken: whole cycles, so that the profile cancels in it."""
    opens: int = 0
    closes: int = _DAY
    """Of the regular session."""


class _Sessions(NamedTuple):
    """The prior of all a market's sessions, as each return is seen afterwards and beforehand."""

    ends: np.ndarray
    past: np.ndarray
    coming: np.ndarray

    def behind(self, axis: TimeAxis, count: int, config: SeasonalityConfig) -> np.ndarray:
        """That of an axis' last `count` returns. One across a halt spans the sessions that it missed."""
        assert axis.run
        if axis.run.unbroken:
            return self.past[axis.run.stop - 1 - count : axis.run.stop - 1]
        at = self.ends.searchsorted(axis.stamps[-count - 1 :].view(np.int64), "right")
        past = self.past[at[:-1]]
        for halt in (at[1:] - at[:-1] > 1).nonzero()[0].tolist():
            missed = self.past[at[halt] : at[halt + 1]]
            past[halt] = min(missed @ missed, config.longest_halt) ** 0.5
        return past


@lru_cache(maxsize=64)
def _sessions(market: Market | None, config: SeasonalityConfig) -> _Sessions:
    days = session_stamps(market).astype("M8[D]")
    prior = np.sqrt(_days_spanned(days, market, (), config))
    return _Sessions((days + DAY).view(np.int64) * _DAY, prior, _unforeseen(prior, days, market))


@lru_cache(maxsize=64)
def _prior(axis: TimeAxis, count: int, config: SeasonalityConfig) -> _Prior:
    """For the axis' last `count` bars."""
    if axis.run:
        own, stop = _sessions(axis.run.market, config), axis.run.stop
        days, past = axis.stamps[-count:].view(np.int64), own.behind(axis, count - 1, config)
        ends = np.concatenate([days + _DAY, own.ends[stop : stop + MAX_HORIZON]])
        return _Prior(ends, np.concatenate([past, own.coming[stop - 1 : stop - 1 + MAX_HORIZON]]), 1)
    schedule, stamps = axis.schedule, np.concatenate([axis.stamps[-count:], axis.future(MAX_HORIZON)])
    wall = stamps
    if axis.zone and schedule.zone:
        wall = wall_clock(stamps, schedule.zone)
    wall = wall.view(np.int64) + schedule.lag // np.timedelta64(1, "us")
    days, market = (wall // _DAY).view("M8[D]"), schedule.market
    if schedule.intraday:
        prior = _intraday(
            wall, np.diff(stamps.view(np.int64)), market, axis.holidays, schedule.erratic, config
        )
    else:
        prior = _daily(days, market, axis.holidays, config)
    prior.scales[-MAX_HORIZON:] = _unforeseen(prior.scales[-MAX_HORIZON:], days[-MAX_HORIZON - 1 :], market)
    return prior


def _unforeseen(scales: np.ndarray, days: np.ndarray, market: Market | None) -> np.ndarray:
    """A calendar lists past storms like holidays. The bar after one was due to be ordinary."""
    if market is None or not (after := np.diff(market.sudden_closures().searchsorted(days)) > 0).any():
        return scales
    ordinary = np.diff(days) == DAY
    return np.where(after, np.median(scales[ordinary]), scales) if ordinary.any() else scales


def _days_spanned(
    days: np.ndarray, market: Market | None, holidays: Holidays, config: SeasonalityConfig
) -> np.ndarray:
    """The variance between neighbouring dates, in sessions: 1, and more for closed days and missed ones."""
    gaps = np.maximum(np.diff(days.view(np.int64)), 1)
    sessions, rest = np.ones_like(gaps), config.rest_elsewhere
    if market is not None:
        region = str(market.zone).partition("/")[0]
        rest = {"America": config.rest_america, "Asia": config.rest_asia}.get(region, rest)
        listed = market.sessions(days[0], days[-1])
        missed = listed[days.take(days.searchsorted(listed)) != listed].tolist()
        added = {day for code, day in holidays if code in ("", market.name)}
        missed = [day for day in missed if market.knows(day.year) and str(day) not in added]
        np.add.at(sessions, days.searchsorted(np.array(missed, "M8[D]")) - 1, 1)
    weekdays = np.maximum(np.busday_count(days[:-1] + DAY, days[1:] + DAY) - sessions, 0)
    return np.minimum(sessions + rest * (gaps - sessions + weekdays), config.longest_halt)


def _daily(days: np.ndarray, market: Market | None, holidays: Holidays, config: SeasonalityConfig) -> _Prior:
    usual = max(int(bar_size(days[-MAX_HORIZON:].view(np.int64))), 1)
    ends = (_last_days(days, usual) + DAY).view(np.int64) * _DAY
    weekdays = weekday(days[1:])
    every_day = len(set(weekdays[-14:])) == 7
    if usual == 1 and not every_day:
        return _Prior(ends, np.sqrt(_days_spanned(days, market, holidays, config)), 1)
    prior = np.sqrt(np.clip(np.rint(np.diff(days.view(np.int64)) / usual), 1, config.longest_halt))
    if usual > 1:
        return _Prior(ends, prior, min(7 / 5 / usual, 1))
    weekend = np.maximum(weekdays - 4, 0)
    prior *= np.where(weekend, config.weekend, 1)
    return _Prior(ends, prior, 1, weekend, np.ones(3, bool), cycle=_whole_cycles(7, config))


def _last_days(days: np.ndarray, usual: int) -> np.ndarray:
    """The last weekday of weekly and slower bars. One stamped with its period's first day holds it all."""
    if usual < 7:
        return days
    months = days.astype("M8[M]")
    if usual % 7 == 0 and np.median(weekday(days)) == 0:
        days = days + (usual - 1 - weekday(days)) * DAY
    elif usual >= 27 and (days - months).astype(np.int64).mean() < 3:
        days = (months + np.timedelta64(round(usual / 30.4), "M")).astype("M8[D]") - DAY
    return np.busday_offset(days, 0, roll="backward")


def _whole_cycles(cycle: float, config: SeasonalityConfig) -> int:
    return round(cycle * np.ceil(config.local_bars / cycle))


def _intraday(
    ends: np.ndarray,
    gaps: np.ndarray,
    market: Market | None,
    holidays: Holidays,
    erratic: bool,
    config: SeasonalityConfig,
) -> _Prior:
    """Slots are the minutes of the day at which bars end, from the day's first on, and one for the night."""
    bar = max(bar_size(gaps[-MAX_HORIZON:].cumsum()), 1) / _MINUTE
    spans, days = gaps / _MINUTE, ((ends - 1) // _DAY).view("M8[D]")
    if erratic:
        return _Prior(ends, np.ones(len(gaps)), len(ends) / len(np.unique(days)))
    width, long = max(bar, 1), spans >= bar + config.shortest_night
    minutes = ends // _MINUTE if market else _on_one_clock(ends // _MINUTE, long)
    dates = minutes // 1440  # NumPy divides by a constant far faster than it takes a remainder.
    seen = np.bincount(of_day := minutes - 1440 * dates) > 0
    times, slot, count = seen.nonzero()[0], (seen.cumsum() - 1)[of_day], np.count_nonzero(seen)
    steps = np.diff(times, prepend=times[-1] - 1440)
    closures = np.maximum(steps - np.ceil(width), 0)
    closed = np.diff(dates * closures.sum() + closures.cumsum()[slot])
    later = np.flatnonzero(np.diff(days.view(np.int64)))
    distinct = np.append(days[0], days[later + 1])
    rests = not np.bincount(weekday(distinct), minlength=7).all()
    nights = long & ((closed >= config.shortest_night) | (rests & (spans > 1440)))
    all_day = closures.max() < config.shortest_night

    first = int(np.bincount(slot[1:][nights], minlength=1).argmax())
    order = (np.arange(count) + first) % count
    times, lengths, apart, slot = (
        times[order],
        (steps - closures)[order],
        closures[order] > 0,
        order.argsort()[slot],
    )
    of, rate, hours = slot[1:].copy(), np.ones(count), (0, _DAY)
    variance = np.full(len(gaps), bar)
    if nights.any() and not all_day:
        last = int(np.bincount(slot[:-1][nights]).argmax())
        of[:-1][nights[1:]] = last  # a half day's close is a close too
        opens, closes = 0, last
        if market is not None:
            hours = _regular_hours(market, days[-1])
            regular = np.flatnonzero((times * _MINUTE > hours[0]) & (times * _MINUTE <= hours[1]))
            if len(regular):
                opens, closes = regular[0] * (regular[0] > 1), regular[-1]  # one bar before is an auction
        opening = config.opening[0] * np.log1p(lengths[opens:].cumsum() / config.opening[1])
        rate[opens:] += np.diff(opening, prepend=0) / lengths[opens:]
        apart[[*(opens + np.arange(3)) % count, closes - 1, closes, last]] = True
        variance = (rate * lengths).cumsum()[slot[1:]] * bar / width + config.night * (rate * lengths).sum()
    spanned = _days_spanned(distinct, market, holidays, config)
    variance[later] += (rate * lengths).sum() * (spanned - 1)
    traded = np.clip(spans - closed, bar / 2, config.longest_halt * 1440)
    variance = np.where(
        nights, variance, rate[of] * traded + config.lunch * np.clip(closed, 0, config.shortest_night)
    )
    prior = np.sqrt(variance / (np.median(rate) * bar))
    if all_day and not nights.any():
        prior[weekday(days[1:]) > 4] *= config.weekend

    reach, per_day = config.smooth_minutes / width, max(lengths.sum() / bar, 1)
    kernel = np.exp(-0.5 * (np.arange(-int(2.5 * reach), int(2.5 * reach) + 1) / reach) ** 2)
    slots, cycle = np.where(nights, count, of), _whole_cycles(per_day, config)
    return _Prior(ends, prior, per_day, slots, np.append(apart, True), kernel, cycle, *hours)


@lru_cache(maxsize=64)
def _regular_hours(market: Market, day: np.datetime64) -> tuple[int, int]:
    hours = market.hours(market.sessions(day - 30 * DAY, day))[:, [0, 3]].astype("m8[us]")
    opens, closes = np.median(hours.astype(np.int64), axis=0)
    return int(opens), int(closes)


def _on_one_clock(minutes: np.ndarray, breaks: np.ndarray) -> np.ndarray:
    """Undo daylight saving where the market's zone is unknown: it moves a session's first bar by an hour."""
    opens = np.append(minutes[0], minutes[1:][breaks]) % 1440
    shifts = (opens - opens[-1] + 720) % 1440 - 720
    return minutes - np.where(np.abs(shifts) == 60, shifts, 0)[np.append(0, breaks.cumsum())]
