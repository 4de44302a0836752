"""Which series can share a scenario, and which of their past returns cover the same time."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dualcast.data.calendar.markets import Market, hinted_market
from dualcast.data.calendar.schedule import all_stamps, evidence_in, joined_future, schedule_of
from dualcast.data.calendar.spacing import MICROSECONDS_A_DAY, as_axis
from dualcast.data.checks import Track
from dualcast.data.stamps import instants, stamp_text
from dualcast.forecaster import History

_CELLS, _BARS = 2**19, (512, 4096)
_FEWEST_SHARED, _COMPARED = 8, 512
"""Of the latest returns. Series with other bar sizes, or other labels for a week, share none."""
_IN_EUROS = ("XETR", "XFRA", "XPAR", "XAMS", "XBRU", "XLIS", "XMIL", "XMAD", "XWBO", "XHEL", "XDUB")
_MIXER = np.int64(0x2545F4914F6CDD1D)


class Timing(NamedTuple):
    """When the bars of some series fall. A daily or slower bar counts by its date in its own market."""

    rows: list[int]
    spans: np.ndarray
    """For each return, oldest first, a number that stands for its start and its end together."""
    origin: int
    following: int
    market: Market | None
    by_date: bool

    def is_level_with(self, other: "Timing") -> bool:
        """Whether neither lacks a bar that the other's origin shows to be over."""
        if not (self.by_date and other.by_date):
            return (self.origin, self.following) == (other.origin, other.following)
        lead = min(self.following - other.origin, other.following - self.origin)
        # On a morning in New York, Tokyo has that date's close already.
        return lead > 0 or (lead == 0 and self.market != other.market)

    def shares_bars_with(self, other: "Timing") -> bool:
        shared = np.intersect1d(self.spans[-_COMPARED:], other.spans[-_COMPARED:], assume_unique=True)
        return len(shared) >= _FEWEST_SHARED


class Cohort(NamedTuple):
    """Series whose steps can be taken together."""

    timings: list[Timing]

    @property
    def rows(self) -> np.ndarray:
        return np.sort(np.concatenate([timing.rows for timing in self.timings]))


def bars_compared(series: int) -> int:
    """The returns of each from which their dependence is taken. Many series tell their factors sooner."""
    return min(max(_CELLS // series, _BARS[0]), _BARS[1])


def earlier_bars(histories: Sequence[History], tracks: Iterable[Track]) -> dict[str, Track]:
    """Copies of the bars before each history, to its first. A correlation needs more than a model reads."""
    bars = bars_compared(len(histories)) + 1
    short = {own.item_id: own for own in histories if len(own.close) < bars and len(histories) > 1}
    found = {}
    for track in tracks if short else ():
        if (history := short.get(track.item_id)) is not None and len(track.close) > len(history.close):
            first = int(track.stamps.searchsorted(instants(history.timestamps)[0]))
            rows = slice(max(first + len(history.close) - bars, 0), first + 1)
            stamps, close = track.stamps[rows].copy(), track.close[rows].copy()
            found[track.item_id] = Track(track.item_id, stamps, track.dtype, close, {})
    return found


def lengthened(histories: Sequence[History], earlier: Mapping[str, Track]) -> list[History]:
    """Closes alone, and unchecked: a split among them is one outlier of thousands."""
    axes: dict[Hashable, pd.Index] = {}

    def longer(history: History, track: Track) -> History:
        sound = np.isfinite(track.close) & (track.close > 0)
        start = 0 if sound.all() else np.flatnonzero(~sound)[-1] + 1
        stamps, close, recent = track.stamps[start:-1], track.close[start:], history.timestamps
        if not len(stamps):
            return history
        if (axis := axes.get(key := (stamps.tobytes(), id(recent)))) is None:
            axis = axes[key] = as_axis(
                np.concatenate([stamps, instants(recent)]), getattr(recent, "tz", None)
            )
        closes = np.concatenate([close[:-1] * (history.close[0] / close[-1]), history.close])
        known = max(axis, all_stamps(history), key=len)
        market: dict[str, Any] = {"calendar": history.calendar, "holidays": history.holidays}
        return History(history.item_id, closes, axis, events=history.events, all_timestamps=known, **market)

    return [longer(own, earlier[own.item_id]) if own.item_id in earlier else own for own in histories]


def cohorts_of(histories: Sequence[History]) -> list[Cohort]:
    """Every series is in one. The largest comes first."""
    cohorts: list[Cohort] = []
    ends: list[dict[Hashable, Timing]] = []
    for timing in sorted(_timings(histories), key=lambda own: (-len(own.rows), -own.origin, -len(own.spans))):
        for cohort, others in zip(cohorts, ends, strict=True):
            if all(map(timing.is_level_with, others.values())) and timing.shares_bars_with(cohort.timings[0]):
                break
        else:
            cohorts.append(cohort := Cohort([]))
            ends.append(others := {})
        cohort.timings.append(timing)
        others[timing.origin, timing.following, timing.market] = timing
    return sorted(cohorts, key=lambda cohort: -len(cohort.rows))


def strays_of(histories: Sequence[History], cohorts: Sequence[Cohort], rows: np.ndarray) -> dict[str, str]:
    """Those of `rows` that lie outside the cohort that holds the most of them, each with the reason."""
    if len(cohorts) == 1:
        return {}
    wanted = set(rows.tolist())
    held = [[own for own in cohort.timings if wanted.intersection(own.rows)] for cohort in cohorts]
    main = max(held, key=lambda timings: sum(len(wanted.intersection(own.rows)) for own in timings))

    def last_bar(timing: Timing) -> str:
        return str(stamp_text(histories[timing.rows[0]].timestamps[-1:])[0])

    strays: dict[str, str] = {}
    for timing in (own for timings in held if timings is not main for own in timings):
        rival = next((other for other in main if not timing.is_level_with(other)), None)
        if rival is None or not timing.shares_bars_with(rival):
            reason = "its bars cover other spans of time than the others'"
        elif timing.origin == rival.origin:
            reason = "its next bar ends at another time than the others'"
        else:
            reason = f"its last bar is at {last_bar(timing)}, and the others' at {last_bar(rival)}"
        strays |= {histories[row].item_id: reason for row in timing.rows if row in wanted}
    return strays


def abroad(histories: Sequence[History], cohorts: Sequence[Cohort], rows: np.ndarray) -> dict[str, str]:
    """If `rows` surely trade in several countries, one series from each, with its market."""
    wanted, countries = set(rows.tolist()), defaultdict(list)
    for timing in (own for cohort in cohorts for own in cohort.timings):
        market, held = timing.market, wanted.intersection(timing.rows)
        if held and market and not market.name.startswith("24/"):
            countries["euro" if market.name in _IN_EUROS else str(market.zone)].append(histories[min(held)])
    found = {}
    for members in countries.values() if len(countries) > 1 else ():
        for history in members:
            schedule = schedule_of(all_stamps(history), history.calendar, history.item_id)
            if schedule.market and schedule.is_certain():
                found[history.item_id] = schedule.market.name
                break
    return found if len(found) > 1 else {}


def _timings(histories: Sequence[History]) -> list[Timing]:
    by_object: dict[Hashable, Timing] = {}
    by_value: dict[Hashable, Timing] = {}
    clocks: dict[Hashable, _Clock] = {}
    for row, history in enumerate(histories):
        stamps, clues = history.timestamps, (history.calendar, hinted_market(history.item_id))
        if (timing := by_object.get((id(stamps), clues))) is None:
            ticks = _ticks(stamps)
            if (timing := by_value.get((ticks.tobytes(), clues))) is None:
                # Series that differ only in an old halt keep one schedule.
                known = instants(all_stamps(history))
                recent = known[-evidence_in(known) :].tobytes(), clues
                clock = clocks[recent] = clocks.get(recent) or _Clock.of(history)
                ends = clock.ends(stamps)
                spans = ends[:-1] * _MIXER + ends[1:]
                timing = Timing([], spans, int(ends[-1]), clock.following, clock.market, clock.by_date)
            by_object[id(stamps), clues] = by_value[ticks.tobytes(), clues] = timing
        timing.rows.append(row)
    return list(by_value.values())


class _Clock(NamedTuple):
    market: Market | None = None
    by_date: bool = False
    lag: int = 0
    following: int = 0

    @classmethod
    def of(cls, history: History) -> "_Clock":
        clock, known = cls(), all_stamps(history)
        if isinstance(known, pd.DatetimeIndex):
            schedule = schedule_of(known, history.calendar, history.item_id)
            clock = cls(schedule.market, not schedule.intraday, int(schedule.lag // np.timedelta64(1, "us")))
        return clock._replace(following=int(clock.ends(joined_future([history], 1))[0]))

    def ends(self, stamps: pd.Index) -> np.ndarray:
        if not self.by_date:
            return _ticks(stamps) + self.lag
        if stamps.tz:
            local = (
                stamps.tz_convert(self.market.zone) if self.market and not stamps.is_normalized else stamps
            )
            stamps = local.tz_localize(None)
        # A bar that is stamped at its start lies mostly on the date of its middle.
        return (_ticks(stamps) + self.lag // 2) // MICROSECONDS_A_DAY


def _ticks(stamps: pd.Index) -> np.ndarray:
    if isinstance(stamps, pd.DatetimeIndex):
        return instants(stamps).astype("M8[us]", copy=False).view(np.int64)
    return stamps.to_numpy(np.int64)
