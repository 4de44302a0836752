"""Schedules of daily, weekly, monthly and slower bars."""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from dualcast.data.calendar.markets import Market
from dualcast.data.calendar.pattern import (
    NO_FIT,
    Clues,
    Schedule,
    days_after,
    fit_days,
    guess_note,
    market_of_days,
    usual_week,
    weekday,
)
from dualcast.data.stamps import DAY, usual_gap

Days = Callable[[np.datetime64, np.datetime64], np.ndarray]
"""The days on which a bar could fall, between two dates."""


def daily_schedule(clues: Clues) -> Schedule:
    days = clues.days()
    gap = int(usual_gap(days) // DAY)
    if gap >= 27 or gap % 7 == 0:
        return _periodic_schedule(clues, gap)
    week = usual_week(days)
    if gap > 1 and not clues.named:
        if not week.all() and not week[:5].all():
            return _schedule(clues, f"{gap} days", lambda n: days_after(days[-1], n, None, week), note=NO_FIT)
        return _schedule(
            clues, f"{gap} days", lambda n: days[-1] + gap * DAY * np.arange(1, n + 1), note=NO_FIT
        )
    if week.all() and not clues.named:
        # Shares that are filled forward over weekends look the same as coins, so only an id settles it.
        coin = (
            next((m for m, _ in clues.markets() if m.name == "24/7"), None) if clues.hint == "24/7" else None
        )
        return _schedule(
            clues, "1 day", lambda n: days_after(days[-1], n, None, week), coin, lambda: bool(coin)
        )
    market, is_certain = market_of_days(clues)
    last = clues.days(market)[-1]
    note = guess_note(market, clues) if market else NO_FIT
    return _schedule(clues, "1 day", lambda n: days_after(last, n, market, week), market, is_certain, note)


def _schedule(
    clues: Clues,
    bar: str,
    next_days: Callable[[int], np.ndarray],
    market: Market | None = None,
    is_certain: Callable[[], bool] = lambda: False,
    note: str | None = None,
) -> Schedule:
    """Bars keep their usual time of day, if they have one."""
    wall = clues.wall(market)[-10:]
    times, counts = np.unique(wall - wall.astype("M8[D]"), return_counts=True)
    zone = market.zone if market and clues.stamps.tz else clues.stamps.tz
    return Schedule(
        bar, lambda n: next_days(n) + times[counts.argmax()], zone, market, cache(is_certain), note=note
    )


def _periodic_schedule(clues: Clues, gap: int) -> Schedule:
    """Bars on one day of each week or month: a fixed day, or its first or last day of trading."""
    pointed = [market for market, pointed_to in [next(clues.markets(), (None, False))] if pointed_to]
    home = pointed[0] if pointed else None
    days = clues.days(home)
    monthly = gap >= 27 and not (gap % 7 == 0 and len(set(weekday(days[:-1]))) == 1)
    period = _month if monthly else _week
    stride = max(int(usual_gap(period(days))), 1)
    bar = f"{stride} {'month' if monthly else 'week'}{'s' * (stride > 1)}"

    def continued(possible: Days, side: int) -> Callable[[int], np.ndarray]:
        def next_days(count: int) -> np.ndarray:
            anchors = _anchors(
                possible,
                period,
                side,
                days[-1],
                days[-1] + (count + 1) * stride * (31 if monthly else 7) * DAY,
            )
            ahead = period(anchors) - period(days[-1:])
            return anchors[(ahead > 0) & (ahead % stride == 0)][:count]

        return next_days

    usual = _usual_day(days, monthly)
    # The newest bar may be unfinished, and so stamped with the day of the download.
    for possible, market in _possible_days(clues, usual, days):
        for side in (-1, 0):
            if np.isin(days[:-1], _anchors(possible, period, side, days[0], days[-1])).all():
                return _schedule(clues, bar, continued(possible, side), market or home, lambda: bool(home))
    return _schedule(clues, bar, continued(usual, -1), home, lambda: bool(home), NO_FIT)


def _possible_days(clues: Clues, usual: Days, days: np.ndarray) -> Iterator[tuple[Days, Market | None]]:
    if clues.named:
        yield clues.named.sessions, clues.named
    yield usual, None
    yield _weekdays, None
    if np.is_busday(days).all():
        yield from ((market.sessions, market) for market, _ in clues.markets() if fit_days(market, days))


def _every_day(first: np.datetime64, last: np.datetime64) -> np.ndarray:
    return np.arange(first, last + DAY)


def _weekdays(first: np.datetime64, last: np.datetime64) -> np.ndarray:
    days = _every_day(first, last)
    return days[np.is_busday(days)]


def _usual_day(days: np.ndarray, monthly: bool) -> Days:
    """Days whose last in each period is the series' usual weekday, or its usual day of the month."""
    position = _day_of_month if monthly else weekday
    usual = np.bincount(position(days)).argmax()
    if monthly and (_day_of_month(days[:-1] + DAY) == 0).all():
        usual = np.intp(30)

    def possible(first: np.datetime64, last: np.datetime64) -> np.ndarray:
        span = _every_day(first, last)
        return span[position(span) <= usual]

    return possible


def _anchors(
    possible: Days,
    period: Callable[[np.ndarray], np.ndarray],
    side: int,
    first: np.datetime64,
    last: np.datetime64,
) -> np.ndarray:
    """The first (side 0) or last (side -1) possible day of each period around a span."""
    days = possible(first - 40 * DAY, last + 40 * DAY)
    changes = np.diff(period(days)) > 0
    return days[:-1][changes] if side else days[1:][changes]


def _week(days: np.ndarray) -> np.ndarray:
    return (days.astype(np.int64) + 3) // 7


def _month(days: np.ndarray) -> np.ndarray:
    return days.astype("M8[M]").astype(np.int64)


def _day_of_month(days: np.ndarray) -> np.ndarray:
    """The first is 0."""
    return (days - days.astype("M8[M]")).astype(np.int64)
