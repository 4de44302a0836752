"""The shape of an answer to "when do this series' bars fall?", and fitting a market to a series' days."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import tzinfo

import numpy as np
import pandas as pd

from dualcast.data.calendar.markets import Market, candidates
from dualcast.data.stamps import DAY

NO_FIT = (
    "no market calendar fits the dates, so the forecast continues their pattern; name one with --calendar"
)

_CONVINCING = 6
"""Holidays kept in common, beyond which no other market is tried."""


@dataclass(frozen=True)
class Schedule:
    bar: str
    """The length of a bar, in words."""
    following: Callable[[int], np.ndarray]
    """The next so many stamps, as the clock in `zone` reads."""
    zone: tzinfo | None = None
    market: Market | None = None
    is_certain: Callable[[], bool] = lambda: False
    """Whether the market is beyond doubt. Finding out may mean trying every other, so it is asked late."""
    lag: np.timedelta64 = field(default_factory=lambda: np.timedelta64(0, "us"))
    """From an intraday stamp to its bar's end."""
    note: str | None = None
    intraday: bool = False


@dataclass(frozen=True)
class Clues:
    """A series' recent stamps, and whatever else points to its market."""

    stamps: pd.DatetimeIndex
    named: Market | None
    hint: str | None

    def wall(self, market: Market | None = None) -> np.ndarray:
        """The stamps on a market's clock, or on their own. Stamps with no zone are taken to be local."""
        local = self.stamps.tz_convert(market.zone) if market and self.stamps.tz else self.stamps
        return local.tz_localize(None).to_numpy("M8[us]")

    def days(self, market: Market | None = None) -> np.ndarray:
        return np.unique(self.wall(market).astype("M8[D]"))

    def markets(self) -> Iterator[tuple[Market, bool]]:
        """Markets to try, and whether something besides the stamps points to each."""
        return iter([(self.named, True)]) if self.named else candidates(self.hint, self.stamps.tz)


@dataclass(frozen=True)
class Fit:
    market: Market
    holidays: int
    """The weekdays on which both the market and the series rest."""
    missing: int
    """The market's sessions that the series lacks."""


def fit_days(market: Market, days: np.ndarray) -> Fit | None:
    """None if the series trades when the market is closed, beyond a vendor's rare slip."""
    sessions = market.sessions(days[0], days[-1])
    strays = int((~np.isin(days, sessions)).sum())
    if strays > len(days) // 400:
        return None
    weekdays = int(np.busday_count(days[0], days[-1] + DAY))
    return Fit(market, max(weekdays - len(sessions) - strays, 0), len(sessions) - len(days) + strays)


def market_of_days(clues: Clues) -> tuple[Market | None, Callable[[], bool]]:
    """The market whose holidays the series keeps, and a test of whether that is beyond doubt."""
    if clues.named:
        return clues.named, lambda: True
    days = clues.days()
    never_rests = np.is_busday(days).all() and len(days) == np.busday_count(days[0], days[-1] + DAY)
    fits = []
    for market, pointed_to in clues.markets():
        fit = fit_days(market, clues.days(market))
        if fit and (fit.holidays >= _CONVINCING or (pointed_to and market.name != "24/7")):
            return market, lambda: True
        if fit and not fit.missing:
            return market, lambda: not never_rests and _fits_no_other(market, clues)  # noqa: B023
        if fit and fit.holidays >= 2:
            fits.append(fit)
        if never_rests and not pointed_to:
            break  # with no holiday to go by, any market beyond the likeliest would be a worse guess
    return (max(fits, key=lambda fit: fit.holidays).market if fits else None), lambda: False


def _fits_no_other(market: Market, clues: Clues) -> bool:
    fits = (fit_days(other, clues.days(other)) for other, _ in clues.markets() if other != market)
    return not any(fit and not fit.missing for fit in fits)


def guess_note(market: Market, clues: Clues) -> str | None:
    """Say so when a market was chosen on no evidence but its being common."""
    fit = None if next(clues.markets()) == (market, True) else fit_days(market, clues.days(market))
    if fit is None or fit.holidays:
        return None
    return (
        f"the dates span no holiday, so the calendar {market.name} was assumed; name another with --calendar"
    )


def days_after(last: np.datetime64, count: int, market: Market | None, week: np.ndarray) -> np.ndarray:
    """A market's next sessions, or with none the next days whose weekday is true in `week`."""
    if market is None:
        return np.busday_offset(last, np.arange(1, count + 1), roll="backward", weekmask=week.tolist())
    return market.sessions(last + DAY, last + (2 * count + 60) * DAY)[:count]


def weekday(days: np.ndarray) -> np.ndarray:
    """Monday is 0."""
    return (days.astype("M8[D]").astype(np.int64) + 3) % 7


def usual_week(days: np.ndarray) -> np.ndarray:
    """The weekdays on which a series trades. Those that it is too short to show follow its weekend."""
    seen = np.bincount(weekday(days), minlength=7)
    offered = np.bincount(weekday(np.arange(days[0], days[-1] + DAY)), minlength=7)
    week = 4 * seen > offered
    if not week.any():
        return seen > 0
    return np.where(offered > 0, week, (np.arange(7) < 5) | week[5:].any())
