"""How far each bar is expected to move, beside an ordinary one, from what is known beforehand.

A return's factor is a prior from the stamps alone, times what the series' own past adds, raised by any event.
Arrays here run over the returns that are read and then over `MAX_HORIZON` coming ones, so that the horizon
asked for changes nothing. Times are whole microseconds on the market's clock.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dualcast.data.calendar.markets import Market, hinted_market
from dualcast.data.calendar.schedule import all_stamps, joined_future, schedule_of
from dualcast.data.stamps import usual_gap
from dualcast.forecaster import History
from dualcast.grammar import MAX_HORIZON

CONTEXT = 4096
"""The most prices that are read: 52 opens of five-minute bars."""
_DAILY_CONTEXT = 1280

_MINUTE = 60_000_000
_HOUR = 60 * _MINUTE
_DAY = 24 * _HOUR

_CLOSED_DAY = 0.08
_MISSED_POWER = 1.0
_NIGHT = 0.25
_LONG_NIGHT = 0.3
_BREAK = 0.1
_OPENING = (100.0, 5.0)
_CLOSING = 5.0
_WEEKEND = 0.85

_LOCAL_BARS = 48
_CLIP = 4.0
_SMOOTH_MINUTES = 30.0
_TRUST_SMOOTH, _TRUST_SLOT, _TRUST_EDGE = 20.0, 60.0, 4.0

_EARNINGS, _OTHER_EVENT = 3.2, 1.2
_TRUST_EVENT = 6.0
_EVENT_DAYS = 60
_EVENT_CLIP = 4.0
_AFTERMATH = ((0, 1, 2, 3, 6), (0.65, 1.0, 1.08, 1.11, 1.14))


def bar_scales(histories: Sequence[History], past: int, horizon: int) -> tuple[list[np.ndarray], np.ndarray]:
    """The factors of each history's last `past` returns, or of all that it has, and [series, step] to come."""
    before, after = [], np.empty((len(histories), horizon))
    for row, history in enumerate(histories):
        count = min(len(history.close), max(past + 1, _prices_read(history)))
        scales = _scales(history, count)
        before.append(scales[max(count - 1 - past, 0) : count - 1])
        after[row] = scales[count - 1 : count - 1 + horizon]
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


def _prices_read(history: History) -> int:
    stamps = history.timestamps
    if len(stamps) <= _DAILY_CONTEXT or not isinstance(stamps, pd.DatetimeIndex):
        return _DAILY_CONTEXT
    ticks = stamps.asi8
    span = np.timedelta64(int(ticks[-1] - ticks[-_DAILY_CONTEXT]), stamps.unit)
    return CONTEXT if span < np.timedelta64(_DAILY_CONTEXT - 2, "D") else _DAILY_CONTEXT


def _scales(history: History, count: int) -> np.ndarray:
    bars = _bars_of(history, count)
    if bars is None:
        return np.ones(count - 1 + MAX_HORIZON)
    hits = None if history.events is None or not len(history.events) else _place(history.events, bars)
    if hits is None and bars.slots is None:
        return bars.prior
    moves = np.abs(np.diff(np.log(history.close[-count:])))
    scales = bars.prior
    if bars.slots is not None:
        scales = scales * _own_profile(moves / scales[: count - 1], bars.slots, hits)
    return scales if hits is None or not len(hits.at) else _with_events(scales, moves, bars, hits)


# What the stamps alone say


class _Slots(NamedTuple):
    """The kinds of bar whose sizes are estimated, such as times of day. Neighbours lie next to each other."""

    of: np.ndarray
    """Each return's."""
    apart: np.ndarray
    """Whether a slot is unlike its neighbours."""
    kernel: np.ndarray
    window: int
    """The bars over which local volatility is taken."""
    weekend: np.ndarray | None = None
    """Each return's, where trading goes on around the clock."""


class _Bars(NamedTuple):
    ends: np.ndarray
    """Of each price's bar. A daily or slower one ends with its last day."""
    prior: np.ndarray
    per_day: float
    slots: _Slots | None = None
    hours: tuple[int, int] = (0, _DAY)
    """The regular session's open and close."""


@dataclass(frozen=True)
class _Axis:
    """Series that agree in their stamps and their calendar share the work."""

    identity: tuple[Any, ...]
    count: int
    history: History = field(compare=False)


def _bars_of(history: History, count: int) -> _Bars | None:
    stamps = all_stamps(history)
    if count < 2 or not isinstance(stamps, pd.DatetimeIndex):
        return None
    ticks = stamps.asi8[-(count if count == _DAILY_CONTEXT else max(count, 3 * CONTEXT)) :]
    market = history.calendar, hinted_market(history.item_id), history.holidays
    return _bars(_Axis((ticks.tobytes(), stamps.dtype, market), count, history))


@lru_cache(maxsize=64)
def _bars(axis: _Axis) -> _Bars | None:
    history = axis.history
    schedule = schedule_of(pd.DatetimeIndex(all_stamps(history)), history.calendar, history.item_id)
    parts = history.timestamps[-axis.count :], joined_future([history], MAX_HORIZON)
    wall = np.concatenate([_wall(pd.DatetimeIndex(part), schedule.zone) for part in parts])
    if schedule.intraday:
        moments = np.concatenate([_wall(pd.DatetimeIndex(part), None) for part in parts])
        lag = int(schedule.lag / np.timedelta64(1, "us"))
        bars = _intraday(wall + lag, np.diff(moments), schedule.market)
    else:
        bars = _daily(wall // _DAY, schedule.market)
    bars.prior.flags.writeable = False
    return bars


def _wall(stamps: pd.DatetimeIndex, zone: Any) -> np.ndarray:
    if stamps.tz:
        stamps = stamps.tz_convert(zone).tz_localize(None)
    return stamps.to_numpy("M8[us]").view(np.int64)


def _weekday(days: np.ndarray) -> np.ndarray:
    return (days + 3) % 7


def _sessions_spanned(days: np.ndarray, market: Market | None) -> np.ndarray:
    if market is None:
        return np.ones(len(days) - 1)
    dates = days.astype("M8[D]")
    return np.maximum(np.diff(market.sessions(dates[0], dates[-1]).searchsorted(dates, side="right")), 1)


def _daily(days: np.ndarray, market: Market | None) -> _Bars:
    gaps = np.maximum(np.diff(days), 1)
    usual = int(usual_gap(days))
    if usual > 1:
        prior = np.maximum(np.rint(gaps / usual), 1) ** (_MISSED_POWER / 2)
        return _Bars((_last_days(days, usual) + 1) * _DAY, prior, 7 / 5 / usual)
    weekdays = _weekday(days[1:])
    if np.bincount(weekdays, minlength=7).min() > len(days) / 14:
        weekend = np.maximum(weekdays - 4, 0)
        slots = _Slots(weekend, np.ones(3, dtype=bool), np.ones(1), 7 * (_LOCAL_BARS // 7))
        return _Bars(
            (days + 1) * _DAY, np.where(weekend, _WEEKEND, 1) * gaps ** (_MISSED_POWER / 2), 1, slots
        )
    sessions = _sessions_spanned(days, market)
    return _Bars((days + 1) * _DAY, np.sqrt(sessions**_MISSED_POWER + _CLOSED_DAY * (gaps - sessions)), 1)


def _last_days(days: np.ndarray, usual: int) -> np.ndarray:
    """The last weekday of each weekly or slower bar. One stamped with its period's first day holds it all."""
    dates = days.astype("M8[D]")
    months = dates.astype("M8[M]")
    if usual % 7 == 0 and np.median(_weekday(days)) == 0:
        dates = (days - _weekday(days) + usual - 1).astype("M8[D]")
    elif usual >= 27 and (dates - months).astype(np.int64).mean() < 3:
        dates = (months + round(usual / 30.4)).astype("M8[D]") - 1
    return np.busday_offset(dates, 0, roll="backward").astype(np.int64)


def _intraday(ends: np.ndarray, gaps: np.ndarray, market: Market | None) -> _Bars:
    bar = int(np.median(gaps[-MAX_HORIZON:]))
    width = max(bar / _MINUTE, 1)
    minutes = ends // _MINUTE
    times = np.flatnonzero(np.bincount(minutes % 1440))
    slot = times.searchsorted(minutes % 1440)
    steps = np.diff(times, prepend=times[-1] - 1440)
    closures = np.maximum(steps - np.ceil(width), 0)
    closed = np.maximum(np.diff(minutes // 1440 * closures.sum() + closures.cumsum()[slot]), 0)
    every_day = np.bincount(_weekday(ends // _DAY), minlength=7).all()
    nights = (closed >= 180) | ((gaps > max(20 * _HOUR, 1.5 * bar)) & ~every_day)
    nights &= gaps > 1.5 * bar
    count = len(times)

    rate, apart = np.ones(count), closures > 0
    opens = int(np.bincount(slot[1:][nights], minlength=1).argmax())
    slot, lengths = (slot - opens) % count, np.roll(steps - closures, -opens)
    apart = np.roll(apart, -opens)
    elapsed = lengths.cumsum()
    has_sessions = nights.any() and closures.max() >= 180
    if has_sessions:
        rate += np.diff(_OPENING[0] * np.log1p(elapsed / _OPENING[1]), prepend=0) / lengths
        last = int(np.bincount(slot[:-1][nights]).argmax())
        rate[last] += _CLOSING / lengths[last]
        apart[[last - 1, last, 1 % count]] = True
    day = (rate * lengths).sum()
    of = slot[1:].copy()
    traded = np.maximum(gaps / _MINUTE - closed, bar / _MINUTE / 2)
    if has_sessions:
        of[:-1][nights[1:]] = last  # a half day's close is a close too
    variance = rate[of] * traded + _BREAK * closed
    days = (ends - 1) // _DAY
    missed = _sessions_spanned(days, market)[nights] - 1
    rested = np.maximum(gaps[nights] / _DAY - missed - 1, 0)
    since_open = (rate * lengths).cumsum()[slot[1:][nights]] if has_sessions else width
    variance[nights] = since_open * min(bar / _MINUTE, 1) + day * (
        _NIGHT * (1 + _LONG_NIGHT * rested) + missed
    )
    of[nights] = count
    prior = np.sqrt(variance / (np.median(rate) * bar / _MINUTE))

    weekend = None
    if not nights.any() and closures.max() < 180:
        weekend = _weekday(days[1:]) > 4
        prior[weekend] *= _WEEKEND
    reach = _SMOOTH_MINUTES / width
    half = min(int(2.5 * reach), count)
    kernel = np.exp(-0.5 * (np.arange(-half, half + 1) / reach) ** 2)
    per_day = elapsed[-1] * _MINUTE / bar
    window = round(per_day * np.ceil(_LOCAL_BARS / per_day))
    hours = (0, _DAY)
    if market is not None and has_sessions:
        session = market.hours(market.sessions(*(days[-1] + np.array([-30, 0])).astype("M8[D]")))
        regular = np.median(session[:, [0, 3]].astype("m8[us]").astype(np.int64), axis=0)
        hours = int(regular[0]), int(regular[1])
    return _Bars(ends, prior, per_day, _Slots(of, np.append(apart, True), kernel, window, weekend), hours)


# What the series' own past adds


def _own_profile(moves: np.ndarray, slots: _Slots, hits: "_Hits | None") -> np.ndarray:
    """How each return's slot has differed from the prior, given absolute returns that are divided by it."""
    count, size = len(moves), len(slots.apart)
    window = min(slots.window, count)
    sums = np.concatenate([[0], moves.cumsum()])
    local = np.empty(count)
    lead = window // 2
    local[lead : lead + count - window + 1] = (sums[window:] - sums[:-window]) / window
    local[:lead], local[lead + count - window :] = local[lead], local[lead + count - window]
    used = local > 0
    if hits is not None:
        used[hits.at[(hits.at < count) & (hits.share > 0.25)]] = False
    of = slots.of[:count]
    sizes = np.divide(moves, local, out=np.zeros(count), where=used)
    seen = np.bincount(of, used, size)
    np.minimum(sizes, _CLIP * ((np.bincount(of, sizes, size) + 1) / (seen + 1))[of], out=sizes)
    total = np.bincount(of, sizes, size)
    if not total.any():
        return np.ones(len(slots.of))
    mean = total.sum() / seen.sum()
    total /= mean

    def smoothed(values: np.ndarray) -> np.ndarray:
        half = len(slots.kernel) // 2
        return np.convolve(values * ~slots.apart, slots.kernel)[half : half + size] + _TRUST_SMOOTH

    trust = np.where(slots.apart, _TRUST_EDGE, _TRUST_SLOT)
    near = np.where(slots.apart, 1, smoothed(total) / smoothed(seen))
    return ((total + trust * near) / (seen + trust))[slots.of]


# Events


class _Hits(NamedTuple):
    """The returns that events fall on. An event has one window, or two if its timing is unknown."""

    kinds: np.ndarray
    """Each event's, in the order of time."""
    first: np.ndarray
    """Each window's first return; `owner` is its event, and `weight` its share of that."""
    owner: np.ndarray
    weight: np.ndarray
    at: np.ndarray
    """Each return in a window; `event` is its event, and `share` its share of that."""
    event: np.ndarray
    share: np.ndarray


def _place(events: pd.DataFrame, bars: _Bars) -> _Hits:
    when = _wall(pd.DatetimeIndex(events["timestamp"]), None)
    order = when.argsort(kind="stable")
    order = order[(when[order] > bars.ends[0] - 2 * _DAY) & (when[order] < bars.ends[-1])]
    timing, kinds = (np.asarray(events[name].array)[order] for name in ("timing", "kind"))
    unknown = timing == "unknown"
    owner = np.repeat(np.arange(len(order)), 1 + unknown)
    late, during = (timing == "after_close")[owner], (timing == "during")[owner]
    late[1:] |= owner[1:] == owner[:-1]
    midnight = (when[order] // _DAY * _DAY)[owner]
    opens, closes = bars.hours
    first = bars.ends.searchsorted(midnight + np.where(late, closes, opens * during), side="right")
    last = first
    if bars.per_day > 1:
        day = np.where(late, bars.ends[np.minimum(first, len(bars.ends) - 1)] // _DAY * _DAY, midnight)
        last = bars.ends.searchsorted(np.where(during, midnight + closes, day + opens), side="right") - during
        last = np.maximum(last, first)
    inside = (first > 0) & (first < len(bars.ends))
    first, owner, lengths = first[inside] - 1, owner[inside], (last - first + 1)[inside]
    weight = np.where(unknown[owner], 0.5, 1)
    at = np.arange(lengths.sum()) + np.repeat(first + lengths - lengths.cumsum(), lengths)
    known = at < len(bars.prior)
    event, share = np.repeat(owner, lengths)[known], np.repeat(weight / lengths, lengths)[known]
    return _Hits(kinds, first, owner, weight, at[known], event, share)


def _with_events(scales: np.ndarray, moves: np.ndarray, bars: _Bars, hits: _Hits) -> np.ndarray:
    count, events, variance = len(moves), len(hits.kinds), scales**2
    clock = np.concatenate([[0], variance.cumsum()])
    day = clock[-1] / len(scales) * bars.per_day if bars.per_day > 1 else bars.per_day
    at_once = float(np.interp(1 / bars.per_day, *_AFTERMATH))
    names = {kind: hits.kinds == kind for kind in set(hits.kinds)}
    prior = np.empty(events)
    for kind, chosen in names.items():
        prior[chosen] = ((_EARNINGS if "earning" in kind.lower() else _OTHER_EVENT) ** 2 - 1) * day * at_once

    start = np.full(events, count)
    start[hits.owner[::-1]] = np.minimum(hits.first[::-1], count)
    sums = np.concatenate([[0], (moves / scales[:count]).cumsum()])
    span = np.minimum(start, max(round(_EVENT_DAYS * bars.per_day), 12))
    local = (sums[start] - sums[start - span]) / np.maximum(span, 1)
    moved = np.bincount(hits.event, hits.share * moves[np.minimum(hits.at, count - 1)], events)
    usual = variance[hits.at]
    expected = local * np.bincount(
        hits.event, hits.share * np.sqrt(usual + hits.share * prior[hits.event]), events
    )
    seen = (span >= 12) & (expected > 0) & (np.bincount(hits.event, hits.at >= count, events) == 0)
    ratios = np.minimum(np.divide(moved, expected, out=np.zeros(events), where=seen), _EVENT_CLIP)
    own = np.empty(events)
    for chosen in names.values():
        earlier, known = ratios[chosen], seen[chosen]
        own[chosen] = (earlier.cumsum() - earlier + _TRUST_EVENT) / (known.cumsum() - known + _TRUST_EVENT)
    base = np.bincount(hits.event, hits.share * usual, events) / np.maximum(
        np.bincount(hits.event, hits.share**2, events), 1e-12
    )
    excess = np.maximum(own**2 * (base + prior) - base, 0)

    total = variance + np.bincount(hits.at, hits.share * excess[hits.event], len(scales))
    if bars.per_day >= 1:
        after = hits.first[:, None] + np.arange(1, int(_AFTERMATH[0][-1] * bars.per_day) + 1)
        after = np.minimum(after, len(scales))
        days = (clock[after] - clock[after[:, :1]]) / day + 1 / bars.per_day
        spent = np.interp(days, *_AFTERMATH) * (hits.weight * excess[hits.owner] / at_once)[:, None]
        total += np.bincount(after[:, :-1].ravel(), np.diff(spent).ravel(), len(scales) + 1)[:-1]
    return np.sqrt(total)
