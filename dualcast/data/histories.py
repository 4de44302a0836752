"""What a forecaster may see of each series at an origin. Every `History` is made here."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dualcast.data.calendar.markets import hinted_market, market_named
from dualcast.data.calendar.schedule import evidence_in
from dualcast.data.calendar.spacing import is_even
from dualcast.data.checks import MARGIN, Track, check_jumps, checked, doubtful
from dualcast.data.clock import EventIndex, NewsIndex
from dualcast.data.ids import Universe
from dualcast.data.later import later_news_notes
from dualcast.data.moments import BarMoments, Moment, parse_as_of
from dualcast.data.origin import Cutter
from dualcast.data.read.events import as_holidays
from dualcast.data.read.frames import FIELDS, Bars, runs
from dualcast.data.stamps import instants
from dualcast.display import terminal_text
from dualcast.errors import InputError
from dualcast.forecaster import History
from dualcast.grammar import MIN_PRICES

_MOST_NOTES = 20
_AT_ONCE = 64
"""Series that are screened together: enough to share the overhead, and few enough to stay in the cache."""


class Prepared(NamedTuple):
    histories: list[History]
    failures: dict[str, str]
    """Why each of the other series has no history."""
    notes: list[str]
    """For the caller to log."""


class UnforecastableError(InputError):
    """No series can be forecast."""

    failures: dict[str, str]


class Entry(NamedTuple):
    """One series' history, or why it has none."""

    history: History | None
    failure: str | None = None
    notes: Sequence[str] = ()


class _Axis(NamedTuple):
    """What follows from a series' stamps alone. Series with the same stamps share one."""

    stamps: bytes
    whole: pd.Index
    recent: pd.Index
    even: bool
    moments: dict[str | None, Moment | str]
    """By the market that an id suggests: the moments of a forecast, or why `as_of` does not fit."""


class Historian:
    """Makes histories from series that end at their origins, with all else that was known by then."""

    def __init__(
        self,
        *,
        news: Any = None,
        events: Any = None,
        calendar: str | None = None,
        holidays: Any = None,
        jumps: str | None = None,
        as_of: Any = "close",
        mended: bool = False,
        universe: Universe | None = None,
    ) -> None:
        """`mended` says that the series are `stretches`, which have been through the checks as a whole.

        `universe` holds all the series that the news and the events were given for.
        """
        check_jumps(jumps)
        self.as_of = parse_as_of(as_of)
        if calendar is not None:
            market_named(calendar)
        self.calendar, self.jumps, self._mended = calendar, jumps, mended
        self.holidays = () if holidays is None else as_holidays(holidays)
        self.news = (
            news if news is None or isinstance(news, NewsIndex) else NewsIndex(news, universe=universe)
        )
        self.events = None if events is None else EventIndex(events, calendar, universe)

    def check_dated(self, dtype: Any) -> None:
        for name, given in ("news", self.news), ("events", self.events):
            if given is not None and dtype.kind != "M":
                raise InputError(f"{name} can be matched only to prices that have dates")
        if self.as_of != "close" and dtype.kind != "M":
            raise InputError("as_of needs prices that have dates")

    def notes(self) -> list[str]:
        """How the events were taken, and the ids in news or events that miss their series."""
        return [note for index in (self.news, self.events) if index is not None for note in index.notes()]

    def entries(
        self, tracks: Sequence[Track], context: int, moments: Sequence[Moment] | None = None
    ) -> Iterator[Entry]:
        """The last `context` sound prices of each series. Only those that a screen doubts are checked.

        `moments`, one for each from `BarMoments.at`, stand in for `as_of` and save working out the calendar.
        """
        axes: dict[tuple[int, bytes], _Axis] = {}
        for start in range(0, len(tracks), _AT_ONCE):
            some = tracks[start : start + _AT_ONCE]
            doubted = _screened([track.take(slice(-context - MARGIN, None)) for track in some])
            for at, track in enumerate(some):
                yield self._entry(track, context, doubted[at], axes, moments[start + at] if moments else None)

    def _entry(
        self,
        track: Track,
        context: int,
        doubted: bool,
        axes: dict[tuple[int, bytes], _Axis],
        moment: Moment | None,
    ) -> Entry:
        stamps = track.stamps[-max(evidence_in(track.stamps), context + MARGIN) :]
        key = len(stamps), stamps[-1:].tobytes()
        if (axis := axes.get(key)) is None or axis.stamps != stamps.tobytes():
            whole, even = track.axis(slice(-len(stamps), None)), is_even(stamps[-context - MARGIN :])
            axis = axes[key] = _Axis(stamps.tobytes(), whole, whole[-context:], even, {})
        recent = axis.recent
        notes: list[str] = []
        if (doubted or not axis.even) and not self._mended:
            track, notes, failure = checked(track, context, self.jumps)
            if failure is not None:
                return Entry(None, failure)
            recent = track.axis()
        if moment is None and (self.news is not None or not isinstance(self.as_of, str)):
            if isinstance(found := self._moment(axis, track.item_id), str):
                return Entry(None, found)
            moment = found
        news = as_of = bar_end = None
        if self.news is not None and moment is not None:
            news, (as_of, bar_end) = self.news.known(track.item_id, moment.as_of), moment
        history = History(
            track.item_id,
            track.close[-context:].copy(),
            recent,
            news,
            self.calendar,
            self.holidays,
            events=None if self.events is None else self.events.of(track.item_id, track.stamps[-1]),
            all_timestamps=axis.whole,
            as_of=as_of,
            bar_end=bar_end,
            **{name: values[-context:].copy() for name, values in track.fields.items()},
        )
        return Entry(history, None, notes)

    def _moment(self, axis: _Axis, item_id: str) -> Moment | str:
        if (hint := hinted_market(item_id)) not in axis.moments:
            bars = BarMoments(axis.whole, self.calendar, item_id, self.holidays, last=1)
            try:
                axis.moments[hint] = bars.at(-1, self.as_of)
            except InputError as misfit:
                axis.moments[hint] = str(misfit)
        return axis.moments[hint]


def _screened(windows: Sequence[Track]) -> list[bool]:
    bounds = np.array([0, *(len(own.close) for own in windows)]).cumsum()
    fields = {
        name: np.concatenate([own.fields.get(name, np.nan * own.close) for own in windows])
        for name in {name for own in windows for name in own.fields}
    }
    return doubtful(np.concatenate([own.close for own in windows]), fields, bounds[:-1], bounds[1:]).tolist()


def histories_at(
    prices: pd.DataFrame | Sequence[Track],
    origin: Any,
    context: int | Callable[[np.ndarray], int],
    *,
    news: Any = None,
    events: Any = None,
    calendar: str | None = None,
    holidays: Any = None,
    jumps: str | None = None,
    as_of: Any = "close",
) -> Prepared:
    """Each series' last `context` sound prices known at the origin, and why the other series have none.

    `prices` is a frame from `as_prices`, or its tracks. `origin` is the last bar that may be seen; a bare
    date means that day's close, and None each series' newest bar. `news`, `events` and `holidays` are paths
    or frames. `context` may be a function of a series' stamps up to the origin. News is known up to `as_of`.
    """
    tracks = tracks_of(prices) if isinstance(prices, pd.DataFrame) else list(prices)
    universe = None if news is None and events is None else Universe.of(tracks)
    historian = Historian(
        news=news,
        events=events,
        calendar=calendar,
        holidays=holidays,
        jumps=jumps,
        as_of=as_of,
        universe=universe,
    )
    historian.check_dated(tracks[0].dtype)
    cutter = Cutter(origin, tracks, calendar)
    seen, failures = _seen(tracks, cutter)
    histories, notes = [], []
    alike = groupby(seen, lambda track: context(track.stamps) if callable(context) else context)
    entries = (entry for count, some in alike for entry in historian.entries(list(some), count))
    for track, entry in zip(seen, entries, strict=True):
        if entry.history is None:
            failures[track.item_id] = str(entry.failure)
        else:
            histories.append(entry.history)
            notes += [f"{terminal_text(track.item_id)}: {note}" for note in entry.notes]
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [
            f"and {len(notes) - _MOST_NOTES:,} more notes; `dualcast inspect` lists faults"
        ]
    notes += cutter.notes(seen) + historian.notes()
    if historian.news is not None:
        notes += later_news_notes(histories, historian.news, historian.as_of, newest=origin is None)
    return Prepared(histories, dict(sorted(failures.items())), notes)


def tracks_of(prices: pd.DataFrame) -> list[Track]:
    """Each series of a frame from `as_prices`. They are views of it."""
    stamps, close = prices["timestamp"], prices["close"].to_numpy(np.float64)
    if stamps.dtype.kind == "M" and stamps.array.unit != "us":
        stamps = stamps.dt.as_unit("us")
    values, dtype = stamps.to_numpy(stamps.dtype.base), stamps.dtype
    fields = [(name, prices[name].to_numpy(np.float64)) for name in FIELDS if name in prices.columns]
    ids, bounds = runs(prices)
    edges = bounds.tolist()
    return [
        Track(item_id, values[rows], dtype, close[rows], {name: column[rows] for name, column in fields})
        for item_id, rows in zip(ids, map(slice, edges, edges[1:]), strict=True)
    ]


def track_of(bars: Bars) -> Track:
    """The one series that `series_bars` gives."""
    return Track(bars.ids[0], instants(bars.stamps), bars.stamps.dtype, bars.close, bars.fields)


def check_forecastable(
    prices: pd.DataFrame,
    origin: Any,
    calendar: str | None = None,
    *,
    as_of: Any = "close",
    holidays: Any = None,
) -> None:
    """Raise if no model could forecast any series, whatever its context. This needs no model."""
    historian = Historian(calendar=calendar, holidays=holidays, jumps="keep", as_of=as_of)
    tracks = tracks_of(prices)
    historian.check_dated(tracks[0].dtype)
    seen, failures = _seen(tracks, Cutter(origin, tracks, calendar))
    for track, entry in zip(seen, historian.entries(seen, MIN_PRICES), strict=True):
        if entry.failure is None:
            return
        failures[track.item_id] = entry.failure
    raise nothing_to_forecast(failures)


def nothing_to_forecast(failures: dict[str, str]) -> UnforecastableError:
    item_id, reason = next(iter(failures.items()))
    others = f" (nor can the other {len(failures) - 1:,} series)" if len(failures) > 1 else ""
    error = UnforecastableError(f"cannot forecast {terminal_text(item_id)}: {reason}{others}")
    error.failures = failures
    return error


def _seen(tracks: list[Track], cutter: Cutter) -> tuple[list[Track], dict[str, str]]:
    """Each series up to the origin, less those that are then too short or have ended."""
    seen, failures = [], {}
    for track in tracks:
        if (count := cutter.count(track)) < len(track.close):
            track = track.take(slice(count))
        if count < MIN_PRICES:
            until = "" if cutter.origin is None else " up to the origin"
            failures[track.item_id] = f"it has {count} prices{until}, and a forecast needs {MIN_PRICES}"
        elif cutter.has_ended(track):
            last = track.when(count - 1)
            failures[track.item_id] = (
                f"its last price is at {last}, long before the origin; --origin {last} forecasts from there"
            )
        else:
            seen.append(track)
    return seen, failures
