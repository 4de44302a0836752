"""Many origins of one panel, and the prices that followed each. Rolling forecasts and backtests ask here."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd

from dualcast.data.book import Book
from dualcast.data.checks import without_jumps
from dualcast.data.currencies import pair_of
from dualcast.data.exposures import Exposures
from dualcast.data.origin import Cutter, parse_origin
from dualcast.data.panel import Panel
from dualcast.data.read.weights import as_book
from dualcast.errors import InputError
from dualcast.grammar import MIN_PRICES

TERMS = ("base", "nav", "unpriced", "proxies")
"""The keywords that go with a book."""
_ROWS_AT_ONCE = 2**18


def rows_from(start: Any, panel: Panel) -> np.ndarray:
    """Each series' first row that is stamped at `start` or later. A time with no zone is on their clock."""
    zone = getattr(panel.dtype, "tz", None)
    try:
        origin = parse_origin(start, panel.stamps[: panel.offsets[1]], zone)
    except InputError as error:
        raise InputError(f"--start: {error}") from None
    if isinstance(origin, int):
        return panel.rows_from(origin)
    moment = origin.moment
    if zone is None or moment.tz is None:
        moment = moment.tz_localize(None).tz_localize(zone, ambiguous=True, nonexistent="shift_forward")
    return panel.rows_from(int(moment.to_datetime64().astype("M8[us]").astype(np.int64)))


def rows_until(end: Any, panel: Panel, calendar: str | None) -> np.ndarray:
    """The row after each series' last bar that is known at `end`."""
    try:
        return Cutter(end, panel, calendar).ends()
    except InputError as error:
        raise InputError(f"--end: {error}") from None


def book_on_terms(weights: Any, options: dict[str, Any]) -> Book | None:
    """It takes those of TERMS out of `options`."""
    terms = {name: options.pop(name) for name in TERMS if name in options}
    if weights is None and any(terms.values()):
        raise InputError("base, nav, unpriced and proxies concern a portfolio, so they need weights")
    return None if weights is None else as_book(weights, **terms)


def positions_of(book: Book, panel: Panel) -> np.ndarray:
    """The series whose bars are a book's origins. Exchange rates count only if it holds nothing else."""
    needed = book.needs(panel.ids, {})
    return np.array([row for row in needed if not pair_of(panel.ids[row])] or needed)


@dataclass(frozen=True)
class Origins:
    """Some moments, at each of which a series is forecast from its latest bar, if that bar is new."""

    panel: Panel
    firsts: np.ndarray
    stops: np.ndarray
    """Each series' bars from the row `firsts` to before the row `stops` may be origins."""
    ticks: np.ndarray
    """The moments, rising, as the panel holds them."""
    every: int

    @classmethod
    def of(
        cls,
        panel: Panel,
        start: Any = None,
        end: Any = None,
        every: int = 1,
        calendar: str | None = None,
        series: np.ndarray | None = None,
    ) -> Self:
        """Every so many of the stamps that any of `series` has, from the first with enough history."""
        if not (isinstance(every, Integral) and every >= 1):
            raise InputError(f"every must be a whole number from 1 up; got {every!r}")
        firsts = panel.offsets[:-1] + MIN_PRICES - 1
        if start is not None:
            firsts = np.maximum(firsts, rows_from(start, panel))
        stops = panel.offsets[1:] if end is None else rows_until(end, panel, calendar)
        firsts = np.minimum(firsts, stops)
        counted = slice(None) if series is None else series
        own = [panel.ticks[first:stop] for first, stop in zip(firsts[counted], stops[counted], strict=True)]
        if not len(ticks := np.sort(pd.unique(np.concatenate(own)))):
            first, last = panel.labels(np.array([panel.ticks.min(), panel.ticks.max()]))
            raise InputError(
                f"no bar from the start to the end has the {MIN_PRICES} prices that a forecast needs; "
                f"the prices run from {first} to {last}"
            )
        return cls(panel, firsts, stops, ticks[::every], every)

    def last(self, count: int, series: np.ndarray | None) -> Self:
        """As far back as holds `count` moments at which all of `series` have a bar."""
        if not (isinstance(count, Integral) and count >= 1):
            raise InputError(f"last must be a whole number from 1 up; got {count!r}")
        own = [self.panel.track(row).stamps.view(np.int64) for row in (() if series is None else series)]
        shared = reduce(np.intersect1d, own, self.ticks)
        if not (first := self.ticks.searchsorted((shared if len(shared) else self.ticks)[-count:][0])):
            return self
        return replace(self, firsts=self._ends(self.ticks[first - 1]), ticks=self.ticks[first:])

    def windows(self, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Up to `size` at a time, oldest first: their series, and the rows after their last bars."""
        starts, dates = self.firsts, max(_ROWS_AT_ONCE // (len(self.firsts) * self.every), 1)
        for ticks in np.split(self.ticks, range(dates, len(self.ticks), dates)):
            stops = self._ends(ticks[-1])
            series = np.arange(len(stops)).repeat(stops - starts)
            rows = np.arange(len(series)) + (stops - (stops - starts).cumsum())[series]
            places = ticks.searchsorted(self.panel.ticks[rows])
            latest = np.flatnonzero((np.diff(places, append=-1) != 0) | (rows + 1 == stops[series]))
            order, starts = latest[places[latest].argsort(kind="stable")], stops
            for first in range(0, len(order), size):
                yield series[order[first : first + size]], rows[order[first : first + size]] + 1

    def _ends(self, tick: int) -> np.ndarray:
        return self.panel.rows_from(tick + 1).clip(self.firsts, self.stops)


@dataclass(frozen=True)
class Outcomes:
    """The closes on which forecasts are scored. They may be adjusted in hindsight: no model sees them."""

    panel: Panel
    adjusted: bool
    """For splits."""

    @cached_property
    def close(self) -> np.ndarray:
        if not self.adjusted:
            return self.panel.close
        return np.concatenate([without_jumps(self.panel.track(at)) for at in range(len(self.panel.ids))])

    def rows(self, series: np.ndarray, ends: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """[window, step]: the row so many of its own bars after each origin, or -1 once it has ended.

        `steps` is [step], or [window, step].
        """
        rows = ends[:, None] - 1 + steps
        return np.where(rows < self.panel.ends[series, None], rows, -1)

    def prices(self, ends: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """At those rows, in the unit of the origin's price; NaN where there is none."""
        unit = self.panel.close[ends - 1] / self.close[ends - 1]
        return np.where(rows < 0, np.nan, self.close[rows] * unit[:, None])

    def returns(self, ends: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The same as simple returns since the origin."""
        return self.prices(ends, rows) / self.panel.close[ends - 1, None] - 1


class BookOutcomes:
    """What a book earned from each of its origins, which are given oldest first."""

    def __init__(self, outcomes: Outcomes) -> None:
        self._outcomes, self._seen = outcomes, outcomes.panel.offsets[:-1].copy()

    def after(
        self, exposures: Exposures, bars: np.ndarray, series: np.ndarray, ends: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Its simple return at each step, NaN if that is unknown, and the tick of each step's last close.

        `series` and `ends` are of the windows that it was valued on, and `bars` is as in `Periods`. It is
        None until every series has closed again, or a weekend with coins would count Monday's loss thrice.
        """
        series, ends, outcomes = series[exposures.rows], ends[exposures.rows], self._outcomes
        if (ends <= self._seen[series]).any():
            return None
        self._seen[series], rows = ends, outcomes.rows(series, ends, bars)
        ticks = outcomes.panel.ticks[rows].max(0)
        # While one series is halted the others trade on, and a hedge must be valued when what it hedges is.
        latest = np.stack([outcomes.panel.rows_from(tick + 1)[series] - 1 for tick in ticks.tolist()], axis=1)
        return exposures.returns(outcomes.returns(ends, np.where(rows < 0, rows, latest))), ticks
