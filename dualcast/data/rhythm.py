"""How far each bar is expected to move, beside an ordinary one, from what is known beforehand.

A return's factor is a prior from the stamps alone, times what the series' own past adds, raised by any event.
Arrays here run over the returns that are read and then over `MAX_HORIZON` coming ones, so that the horizon
asked for changes nothing. Times are whole microseconds on the market's clock. docs/rhythm.md has the method,
and bench/rhythm.py scores a change to a constant.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import tzinfo
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dualcast.data.calendar.days import weekday
from dualcast.data.calendar.markets import Market, hinted_market
from dualcast.data.calendar.schedule import all_stamps, evidence_in, joined_future, schedule_of
from dualcast.data.read.events import TIMINGS
from dualcast.data.stamps import instants, usual_gap
from dualcast.forecaster import History, Holidays
from dualcast.grammar import MAX_HORIZON

CONTEXT = 4096
"""The most prices that are read: 52 opens of five-minute bars, which give the open's size to a tenth."""
_DAILY_CONTEXT = 2048  # With events: 32 quarters' earnings. Twice as many gain next to nothing.

_MINUTE = 60_000_000
_DAY = 1440 * _MINUTE

# Priors. Figures are from US, Chinese and Hong Kong shares to mid-2024, Chinese 15-minute bars and coins.
_REST = {"America": 0.02, "Asia": 0.15}
"""The variance of a weekend's day, in sessions; a holiday has twice that. Asia wakes to America's Friday."""
_REST_ELSEWHERE = 0.07  # Between the two, for want of data.
_LONGEST_HALT = 16  # In sessions. Variance grows in step with a halt up to here, and hardly after.
_NIGHT = 0.3  # Of a session's variance: 0.27 in New York and about 0.35 in Shanghai.
_BREAK = 0.3  # A minute of Shanghai's lunch break, in minutes of quiet trading.
_OPENING = (150.0, 3.0)  # Variance t minutes after Shanghai's open is close to 1 + 150 / (3 + t).
_WEEKEND = 0.9  # Coins' moves on Saturdays and Sundays, beside other days'.
_SHORTEST_NIGHT = 180  # Minutes. Lunch breaks are shorter, and nights between extended hours longer.

# A series' own profile. Each trust is the number of returns that count as much as the prior.
_LOCAL_BARS = 48  # The fewest in local volatility. The loss is level from 16 to 168.
_CLIP = 4.0  # Times a slot's mean: one crash must not widen its time of day for weeks.
_SMOOTH_MINUTES = 30.0  # Wider gains nothing, and blurs the hours at which other markets open.
_TRUST_SMOOTH = 50.0  # For neighbouring slots together. The loss is level from 20 to 100.
_TRUST_SLOT = 150.0  # For one slot against its neighbours: lower follows noise.
_TRUST_EDGE = 4.0  # For opens and closes. Level up to 16, and low because they differ most between markets.
_EVIDENT = 2.5  # Standard errors beyond which a slot's difference is believed, as at a daily release of news.
_FEWEST_BARS = 12  # The mean size of fewer returns is too rough to judge a slot or an event by.

# Events, from US shares' earnings and the Federal Reserve's meetings.
_EARNINGS = 4.0
"""An earnings day's move in ordinary days'. The mean is 3.3, but an uncertain size needs wider bands."""
_OTHER_EVENT = 1.15  # That of the day of a meeting.
_TRUST_EVENT = 12.0  # In events. The loss is level from 6 to 20; with fewer, the 80% band covers too little.
_EVENT_CLIP = 4.0  # Times what earlier events led to expect: one shock must not widen years of bands.
_RECENT_DAYS, _LONG_DAYS = 60, 1000  # The spans of volatility that foretold events' sizes best.
_ANCHOR = 0.6
"""An earnings move follows long-run volatility to this power, and recent volatility for the rest."""
_REVERSION_DAYS = 60  # Recent volatility says less of a distant event. The loss is level from 30 to 100.
_AFTERMATH = ((0, 1, 2, 3, 5), (0.62, 1.0, 1.085, 1.115, 1.135))
"""Sessions since earnings, and the variance added by then as a share of the first day's. 0 is the open."""


def bar_scales(histories: Sequence[History], past: int, horizon: int) -> tuple[list[np.ndarray], np.ndarray]:
    """The factors of each history's last `past` returns, or of all that it has, and [series, step] to come.

    The first arrays may be shared between series, and are then read-only.
    """
    before, after = [], np.empty((len(histories), horizon))
    for row, history in enumerate(histories):
        scales = _scales(history, past + 1)
        before.append(scales[-MAX_HORIZON - past : -MAX_HORIZON])
        after[row] = scales[-MAX_HORIZON:][:horizon]
    return before, after


def series_scales(history: History) -> np.ndarray:
    """The factors of all of a series' returns, for training. Only events' sizes keep to what came before."""
    return _scales(history, len(history.close))[:-MAX_HORIZON]


def event_bars(history: History, horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """Whether an event falls, or may fall, on each of the history's bars, and on each coming one."""
    count = len(history.close)
    falls = np.zeros(count + MAX_HORIZON, dtype=bool)
    if history.events is not None and (bars := _bars_of(history, count)):
        falls[_place(history.events, bars).at + 1] = True
    return falls[:count], falls[count : count + horizon]


def prices_read(stamps: np.ndarray, with_events: bool) -> int:
    """The most prices that the factors of a series with these stamps depend on."""
    evidence = evidence_in(stamps)
    return CONTEXT if evidence > CONTEXT else _DAILY_CONTEXT if with_events else evidence


def _scales(history: History, fewest: int) -> np.ndarray:
    bars = _bars_of(history, fewest)
    if bars is None:
        return np.ones(min(len(history.close), fewest) - 1 + MAX_HORIZON)
    if history.events is None and bars.slots is None:
        return bars.prior
    hits = None if history.events is None else _place(history.events, bars)
    close = history.close[MAX_HORIZON - len(bars.ends) :]
    moves = np.abs(np.log(close[1:] / close[:-1]))
    scales = bars.prior
    if bars.slots is not None:
        scales = scales * _own_profile(moves / scales[:-MAX_HORIZON], bars.slots, hits)
    return scales if hits is None or not len(hits.at) else _with_events(scales, moves, bars, hits)


# What the stamps alone say


class _Slots(NamedTuple):
    """The kinds of bar whose sizes are estimated, such as times of day. Neighbours lie next to each other."""

    of: np.ndarray
    """Each return's."""
    apart: np.ndarray
    """Whether each slot may be unlike its neighbours."""
    kernel: np.ndarray
    window: int
    """The bars over which local volatility is taken: whole cycles, so that the profile cancels in it."""


class _Bars(NamedTuple):
    ends: np.ndarray
    """Of each price's bar. A daily or slower one ends with its last day."""
    prior: np.ndarray
    per_day: float
    slots: _Slots | None = None
    hours: tuple[int, int] = (0, _DAY)
    """The regular session's open and close."""


@dataclass(slots=True, unsafe_hash=True)
class _Stamps:
    """Series that agree in their stamps and their calendar share the work."""

    identity: tuple[Any, ...]
    count: int
    history: History = field(compare=False)


def _bars_of(history: History, fewest: int) -> _Bars | None:
    """None for a series with no dates."""
    stamps = all_stamps(history)
    if not isinstance(stamps, pd.DatetimeIndex) or len(history.close) < 2:
        return None
    values = instants(stamps).astype("M8[us]", copy=False)
    evidence = evidence_in(values)
    count = min(max(prices_read(values, history.events is not None), fewest), len(history.close))
    ticks = values[-evidence:].tobytes(), history.timestamps.asi8[-count:].tobytes()
    market = history.calendar, hinted_market(history.item_id), history.holidays
    return _bars(_Stamps((ticks, stamps.dtype, market), count, history))


@lru_cache(maxsize=64)
def _bars(axis: _Stamps) -> _Bars:
    history = axis.history
    schedule = schedule_of(pd.DatetimeIndex(all_stamps(history)), history.calendar, history.item_id)
    parts = history.timestamps[-axis.count :], joined_future([history], MAX_HORIZON)
    wall = np.concatenate([_wall(part, schedule.zone) for part in parts])
    wall += schedule.lag // np.timedelta64(1, "us")
    if schedule.intraday:
        gaps = np.diff(np.concatenate([_wall(part, None) for part in parts]))
        bars = _intraday(wall, gaps, schedule.market, history.holidays, schedule.erratic)
    else:
        bars = _daily((wall // _DAY).astype("M8[D]"), schedule.market, history.holidays)
    if schedule.market is not None and schedule.market.sudden_closures().size:
        # A calendar lists past storms like holidays. The bar after one was due to be ordinary.
        days = (wall[-MAX_HORIZON - 1 :] // _DAY).astype("M8[D]")
        after = np.diff(schedule.market.sudden_closures().searchsorted(days)) > 0
        ordinary = np.diff(days) == np.timedelta64(1, "D")
        if after.any() and ordinary.any():
            bars.prior[-MAX_HORIZON:][after] = np.median(bars.prior[-MAX_HORIZON:][ordinary])
    bars.prior.flags.writeable = False
    return bars


def _wall(stamps: Any, zone: tzinfo | None) -> np.ndarray:
    if stamps.tz and zone:
        stamps = stamps.tz_convert(zone).tz_localize(None)
    return instants(stamps).astype("M8[us]", copy=False).view(np.int64)


def _days_spanned(days: np.ndarray, market: Market | None, holidays: Holidays) -> np.ndarray:
    """The variance between neighbouring dates, in sessions: 1, and more for closed days and missed ones."""
    gaps = np.maximum(np.diff(days).astype(np.int64), 1)
    sessions, rest = np.ones_like(gaps), _REST_ELSEWHERE
    if market is not None:
        rest = _REST.get(str(market.zone).partition("/")[0], rest)
        listed = market.sessions(days[0], days[-1])
        missed = listed[days.take(days.searchsorted(listed)) != listed].tolist()
        added = {day for code, day in holidays if code in ("", market.name)}
        missed = [day for day in missed if market.knows(day.year) and str(day) not in added]
        np.add.at(sessions, days.searchsorted(np.array(missed, "M8[D]")) - 1, 1)
    weekdays = np.maximum(np.busday_count(days[:-1] + 1, days[1:] + 1) - sessions, 0)
    return np.minimum(sessions + rest * (gaps - sessions + weekdays), _LONGEST_HALT)


def _daily(days: np.ndarray, market: Market | None, holidays: Holidays) -> _Bars:
    usual = max(int(usual_gap(days[-MAX_HORIZON:]).astype(np.int64)), 1)
    ends = (_last_days(days, usual) + 1).astype(np.int64) * _DAY
    weekdays = weekday(days[1:])
    every_day = len(set(weekdays[-14:])) == 7
    if usual == 1 and not every_day:
        return _Bars(ends, np.sqrt(_days_spanned(days, market, holidays)), 1)
    prior = np.sqrt(np.clip(np.rint(np.diff(days).astype(np.int64) / usual), 1, _LONGEST_HALT))
    if usual > 1:
        return _Bars(ends, prior, min(7 / 5 / usual, 1))
    weekend = np.maximum(weekdays - 4, 0)
    slots = _Slots(weekend, np.ones(3, dtype=bool), np.ones(1), _whole_cycles(7))
    return _Bars(ends, prior * np.where(weekend, _WEEKEND, 1), 1, slots)


def _last_days(days: np.ndarray, usual: int) -> np.ndarray:
    """The last weekday of weekly and slower bars. One stamped with its period's first day holds it all."""
    if usual < 7:
        return days
    months = days.astype("M8[M]")
    if usual % 7 == 0 and np.median(weekday(days)) == 0:
        days = days - weekday(days) + usual - 1
    elif usual >= 27 and (days - months).astype(np.int64).mean() < 3:
        days = (months + round(usual / 30.4)).astype("M8[D]") - 1
    return np.busday_offset(days, 0, roll="backward")


def _whole_cycles(cycle: float) -> int:
    return round(cycle * np.ceil(_LOCAL_BARS / cycle))


def _intraday(
    ends: np.ndarray, gaps: np.ndarray, market: Market | None, holidays: Holidays, erratic: bool
) -> _Bars:
    """Slots are the minutes of the day at which bars end, from the day's first on, and one for the night."""
    bar = max(usual_gap(gaps[-MAX_HORIZON:].cumsum()), 1) / _MINUTE
    spans, days = gaps / _MINUTE, ((ends - 1) // _DAY).astype("M8[D]")
    if erratic:
        return _Bars(ends, np.ones(len(gaps)), len(ends) / len(np.unique(days)))
    width, long = max(bar, 1), spans >= bar + _SHORTEST_NIGHT
    minutes = ends // _MINUTE if market else _on_one_clock(ends // _MINUTE, long)
    times = np.flatnonzero(np.bincount(minutes % 1440))
    slot, count = times.searchsorted(minutes % 1440), len(times)
    steps = np.diff(times, prepend=times[-1] - 1440)
    closures = np.maximum(steps - np.ceil(width), 0)
    closed = np.diff(minutes // 1440 * closures.sum() + closures.cumsum()[slot])
    rests = not np.bincount(weekday(days), minlength=7).all()
    nights = long & ((closed >= _SHORTEST_NIGHT) | (rests & (spans > 1440)))
    all_day = closures.max() < _SHORTEST_NIGHT

    first = int(np.bincount(slot[1:][nights], minlength=1).argmax())
    times, lengths, apart = (np.roll(values, -first) for values in (times, steps - closures, closures > 0))
    slot = (slot - first) % count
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
        opening = _OPENING[0] * np.log1p(lengths[opens:].cumsum() / _OPENING[1])
        rate[opens:] += np.diff(opening, prepend=0) / lengths[opens:]
        apart[[*(opens + np.arange(3)) % count, closes - 1, closes, last]] = True
        variance = (rate * lengths).cumsum()[slot[1:]] * bar / width + _NIGHT * (rate * lengths).sum()
    variance += (rate * lengths).sum() * (_days_spanned(days, market, holidays) - 1)
    traded = np.clip(spans - closed, bar / 2, _LONGEST_HALT * 1440)
    variance = np.where(nights, variance, rate[of] * traded + _BREAK * np.clip(closed, 0, _SHORTEST_NIGHT))
    prior = np.sqrt(variance / (np.median(rate) * bar))
    if all_day and not nights.any():
        prior[weekday(days[1:]) > 4] *= _WEEKEND

    reach, per_day = _SMOOTH_MINUTES / width, max(lengths.sum() / bar, 1)
    kernel = np.exp(-0.5 * (np.arange(-int(2.5 * reach), int(2.5 * reach) + 1) / reach) ** 2)
    slots = _Slots(np.where(nights, count, of), np.append(apart, True), kernel, _whole_cycles(per_day))
    return _Bars(ends, prior, per_day, slots, hours)


def _regular_hours(market: Market, day: np.datetime64) -> tuple[int, int]:
    hours = market.hours(market.sessions(day - 30, day))[:, [0, 3]].astype("m8[us]")
    opens, closes = np.median(hours.astype(np.int64), axis=0)
    return int(opens), int(closes)


def _on_one_clock(minutes: np.ndarray, breaks: np.ndarray) -> np.ndarray:
    """Undo daylight saving where the market's zone is unknown: it moves a session's first bar by an hour."""
    opens = np.append(minutes[0], minutes[1:][breaks]) % 1440
    shifts = (opens - opens[-1] + 720) % 1440 - 720
    return minutes - np.where(np.abs(shifts) == 60, shifts, 0)[np.append(0, breaks.cumsum())]


# What the series' own past adds


def _own_profile(moves: np.ndarray, slots: _Slots, hits: "_Hits | None") -> np.ndarray:
    """How each return's slot has differed from the prior, given absolute returns that are divided by it."""
    count, size = len(moves), len(slots.apart)
    window = min(slots.window, count)
    sums = _running(moves)
    local = np.empty(count)
    first, last = window // 2, window // 2 + count - window
    local[first : last + 1] = sums[window:] - sums[:-window]
    local[:first], local[last:] = local[first], local[last]
    used = local > 0
    if hits is not None:
        used[hits.at[(hits.at < count) & (hits.share > 0.25)]] = False
    of = slots.of[:count]
    sizes = np.divide(moves * window, local, out=np.zeros(count), where=used)
    seen = np.bincount(of, used, size)
    total = np.bincount(of, sizes, size)
    for _ in range(2):  # a crash raises the mean that it is first clipped to
        np.minimum(sizes, (_CLIP * (total + _TRUST_EDGE) / (seen + _TRUST_EDGE))[of], out=sizes)
        total = np.bincount(of, sizes, size)
    if not total.any():
        return np.ones(len(slots.of))
    total *= seen.sum() / total.sum()

    def smoothed(values: np.ndarray) -> np.ndarray:
        half = len(slots.kernel) // 2
        return np.convolve(values * ~slots.apart, slots.kernel)[half : half + size] + _TRUST_SMOOTH

    trust = np.where(slots.apart, _TRUST_EDGE, _TRUST_SLOT)
    near = np.where(slots.apart, 1, smoothed(total) / smoothed(seen))
    differences = total - seen * near
    evident = np.maximum(np.abs(differences) - _EVIDENT * near * np.sqrt(seen), 0) / np.maximum(seen, 1)
    evident[seen < _FEWEST_BARS] = 0
    own = near + np.sign(differences) * np.maximum(np.abs(differences) / (seen + trust), evident)
    # Weighted by size, so that slots in which nothing trades leave the others near 1.
    return (own * (seen * own).sum() / (seen * own**2).sum())[slots.of]


def _running(values: np.ndarray) -> np.ndarray:
    """The sum of the values before each position."""
    sums = np.zeros(len(values) + 1)
    values.cumsum(out=sums[1:])
    return sums


# Events


class _Hits(NamedTuple):
    """The returns that events fall on. An event has one window of them, or two if its timing is unknown."""

    kinds: np.ndarray
    """Each event's, in the order of time."""
    first: np.ndarray
    """Each window's first return. `owner` is its event, and `weight` its share of that event's variance."""
    owner: np.ndarray
    weight: np.ndarray
    at: np.ndarray
    """Each return in a window. `event` is its event, and `share` its share of that event's variance."""
    event: np.ndarray
    share: np.ndarray


def _place(events: pd.DataFrame, bars: _Bars) -> _Hits:
    """The events are as `read_events` gives them."""
    ends, (opens, closes) = bars.ends, bars.hours
    columns: Any = [events[name].array for name in ("timestamp", "timing", "kind")]
    dates = columns[0].asi8
    rows = np.flatnonzero((dates >= ends[0] - _DAY) & (dates < ends[-1]))
    rows = rows[dates[rows].argsort(kind="stable")]
    timing, kinds = columns[1].codes[rows], columns[2].to_numpy(object)[rows]
    unknown = timing == TIMINGS.index("unknown")
    owner = np.arange(len(rows)).repeat(1 + unknown)
    midnight, timing = dates[rows][owner], timing[owner]
    late, during = timing == TIMINGS.index("after_close"), timing == TIMINGS.index("during")
    late[1:] |= owner[1:] == owner[:-1]
    first = ends.searchsorted(midnight + np.where(late, closes, opens * during), "right")
    inside = (first > 0) & (first < len(ends))
    first, owner = first[inside], owner[inside]
    weight = np.where(unknown[owner], 0.5, 1)
    if bars.per_day <= 1:
        return _Hits(kinds, first - 1, owner, weight, first - 1, owner, weight)

    # A window runs to the close, or else through any extended hours to the first bar of the next session.
    day = (ends[first] - 1) // _DAY * _DAY
    day += _DAY * (ends[first] - day > closes)
    stop = np.where(during[inside], midnight[inside] + closes, day + opens)
    lengths = np.maximum(ends.searchsorted(stop, "right") + ~during[inside] - first, 1)
    at = np.arange(lengths.sum()) + np.repeat(first - 1 + lengths - lengths.cumsum(), lengths)
    lengths_in_full = np.where(stop > ends[-1], np.maximum(lengths, bars.per_day), lengths)
    event, share = np.repeat(owner, lengths), np.repeat(weight / lengths_in_full, lengths)
    known = at < len(bars.prior)
    return _Hits(kinds, first - 1, owner, weight, at[known], event[known], share[known])


def _with_events(scales: np.ndarray, moves: np.ndarray, bars: _Bars, hits: _Hits) -> np.ndarray:
    variance = scales**2
    clock = _running(variance)
    day = bars.per_day * (clock[-1] / len(scales) if bars.per_day > 1 else 1)
    at_once = float(np.interp(1 / bars.per_day, *_AFTERMATH))
    excess = _event_variances(scales, moves, bars, hits, day * at_once)
    variance += np.bincount(hits.at, hits.share * excess[hits.event], len(scales))
    after = np.minimum(
        hits.first[:, None] + np.arange(1, int(_AFTERMATH[0][-1] * bars.per_day) + 2), len(scales)
    )
    days = (clock[after] - clock[after[:, :1]]) / day + 1 / bars.per_day
    spent = np.interp(days, *_AFTERMATH) * (hits.weight * excess[hits.owner] / at_once)[:, None]
    variance += np.bincount(after[:, :-1].ravel(), (spent[:, 1:] - spent[:, :-1]).ravel(), len(scales) + 1)[
        :-1
    ]
    return np.sqrt(variance)


def _event_variances(
    scales: np.ndarray, moves: np.ndarray, bars: _Bars, hits: _Hits, unit: float
) -> np.ndarray:
    """What each event adds to the bars that it falls on, from nothing but the returns before it."""
    count, events = len(moves), len(hits.kinds)
    start = np.zeros(events, np.intp)
    start[hits.owner[::-1]] = hits.first[::-1]
    known = np.minimum(start, count)
    spans = np.maximum(np.array([[_RECENT_DAYS], [_LONG_DAYS]]) * bars.per_day, _FEWEST_BARS).astype(np.intp)
    spans = np.minimum(known, spans)
    sums = _running(moves / scales[:count])
    recent, long = (sums[known] - sums[known - spans]) / np.maximum(spans, 1)
    calm = np.divide(long, recent, out=np.ones(events), where=recent > 0).clip(1 / 3, 3)
    calm **= _ANCHOR * np.exp((known - start) / (_REVERSION_DAYS * bars.per_day))

    kinds = {kind: hits.kinds == kind for kind in set(hits.kinds)}
    prior = np.empty(events)
    for kind, chosen in kinds.items():
        prior[chosen] = (_EARNINGS * calm[chosen] if "earning" in kind else _OTHER_EVENT) ** 2
    prior = np.maximum(prior - 1, 0) * unit

    def by_event(values: np.ndarray) -> np.ndarray:
        return np.bincount(hits.event, hits.share * values, events)

    usual = scales[hits.at] ** 2
    expected = recent * by_event(np.sqrt(usual + hits.share * prior[hits.event]))
    seen = (known >= _FEWEST_BARS) & (expected > 0) & (by_event(hits.at >= count) == 0)
    ratios = np.divide(by_event(moves.take(hits.at, mode="clip")), expected, out=np.zeros(events), where=seen)
    own = np.empty(events)
    for chosen in kinds.values():
        # Two rows for one announcement must not learn from each other.
        earlier = np.maximum.accumulate(start[chosen])
        earlier = earlier.searchsorted(earlier - max(bars.per_day, 1))
        sizes, number = ratios[chosen], _running(seen[chosen])[earlier] + _TRUST_EVENT
        sizes = np.minimum(sizes, _EVENT_CLIP * (_running(sizes)[earlier] + _TRUST_EVENT) / number)
        own[chosen] = (_running(sizes)[earlier] + _TRUST_EVENT) / number
    ordinary = by_event(usual) / np.maximum(by_event(hits.share), 1e-12)
    return np.maximum(own**2 * (ordinary + prior) - ordinary, 0)
