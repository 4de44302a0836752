"""Which series can share a scenario, and which of their past and coming bars cover the same time."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dualcast.data.calendar.axis import TimeAxis
from dualcast.data.calendar.markets import Market
from dualcast.data.calendar.spacing import MICROSECONDS_A_DAY, as_axis
from dualcast.data.panel import Panel, Windows
from dualcast.data.stamps import instants, stamp_text
from dualcast.display import named_reasons
from dualcast.errors import InputError
from dualcast.forecaster import History
from dualcast.ops.backends import native, thread_count

DEPENDENCE_BARS = 512
"""The returns of each series from which their dependence is taken, however many there are."""
_MOST_LATE = 6  # Intraday bars that a series may lack. After more it may be halted, and about to jump.
_FURTHEST = 2**15  # Coming bars among which those that all series share are sought.
_FEWEST_SHARED = 8
"""Of the latest returns. Series with other bar sizes, or other labels for a week, share none."""
_MIXER = np.int64(0x2545F4914F6CDD1D)


class Timing(NamedTuple):
    """When the bars of some series fall. A daily or slower bar counts by its date in its own market."""

    rows: list[int]
    ends: np.ndarray
    """Of each bar, oldest first, as numbers that all markets share."""
    overdue: int
    """The end of the first bar that the series cannot lack, if others have it."""
    axis: TimeAxis
    clock: "_Clock"

    @property
    def origin(self) -> int:
        return int(self.ends[-1])

    @property
    def market(self) -> Market | None:
        return self.clock.market

    @property
    def closing_hour(self) -> float:
        """Of a daily or slower bar, in hours from its date's start in UTC. NaN if its market is unknown."""
        if not (self.market and self.clock.by_date):
            return np.nan
        day = np.array([self.origin], "M8[D]")
        return float((instants(self.market.closes(day)) - day)[0] / np.timedelta64(1, "h"))

    @property
    def spans(self) -> np.ndarray:
        """For each return, a number that stands for its start and its end together."""
        return self.ends[:-1] * _MIXER + self.ends[1:]

    def coming(self, bars: int) -> np.ndarray:
        """As `ends`."""
        return self.clock.ends(self.axis.future(bars), self.axis)

    def coming_until(self, end: int) -> np.ndarray:
        bars = 16
        while (ends := self.coming(bars))[-1] < end:
            bars *= 4
        return ends[ends <= end]

    def is_level_with(self, other: "Timing") -> bool:
        """Whether neither lacks more than it may of the bars that the other's origin shows to be over."""
        lead = min(self.overdue - other.origin, other.overdue - self.origin)
        # On a morning in New York, Tokyo has that date's close already.
        return lead > 0 or (lead == 0 and self.clock.by_date and self.market != other.market)

    def shares_bars_with(self, other: "Timing") -> bool:
        return len(np.intersect1d(self.spans, other.spans, assume_unique=True)) >= _FEWEST_SHARED


class Cohort(NamedTuple):
    """Series whose steps can be taken together."""

    timings: list[Timing]

    @property
    def rows(self) -> np.ndarray:
        return np.sort(np.concatenate([timing.rows for timing in self.timings]))


class Periods(NamedTuple):
    """A book's holding periods. Each step ends at the next stamp at which every position has a close."""

    start: Any
    """The latest of the positions' last bars."""
    ends: pd.Index
    """For each step that was asked for."""
    bars: np.ndarray
    """[position, step]: the bars of its own, since its last close, for which a position is held."""
    missing: np.ndarray
    """[position]: how many of those were over at the start."""


def holding_periods(
    held: Windows, steps: Sequence[int] | np.ndarray, cohort: Cohort | None = None
) -> Periods:
    """For some rising steps, counted from 1. Positions that cannot share a scenario are refused."""
    timings, steps = (cohort or sole_cohort(held)).timings, np.asarray(steps)
    latest, count = max(timings, key=lambda own: own.origin), int(steps[-1])
    while True:
        coming = [own.coming(count) for own in timings]
        if len(shared := reduce(np.intersect1d, coming)) >= steps[-1]:
            break
        if (count := 4 * count) > _FURTHEST:
            raise InputError(f"the positions have fewer than {steps[-1]} coming closes in common")
    bars, missing = np.empty((len(held), len(steps)), np.int64), np.empty(len(held), np.int64)
    for timing, ends in zip(timings, coming, strict=True):
        bars[timing.rows] = ends.searchsorted(shared[steps - 1], "right")
        missing[timing.rows] = ends.searchsorted(latest.origin, "right")
    stamps = np.append(latest.axis.stamps[-1], latest.axis.future(count)[bars[latest.rows[0]] - 1])
    stamps = as_axis(stamps, latest.axis.zone)
    return Periods(stamps[0], stamps[1:], bars, missing)


def sole_cohort(held: Windows) -> Cohort:
    if strays := strays_of(held, cohorts := cohorts_of(held), np.arange(len(held))):
        raise InputError(
            f"these positions cannot be aligned with the others: {named_reasons(strays)}. Give all the same "
            "bar size, and an --origin at which all have a price"
        )
    return cohorts[0]


def closing_ticks(cohort: Cohort, bars: int) -> np.ndarray:
    """[series, 1 + bars]: how many of all the cohort's coming closes are over by each origin and bar."""
    rows, timings = cohort.rows, cohort.timings
    ticks = np.tile(np.arange(1 + bars), (len(rows), 1))
    if len(timings) > 1:
        own = [np.append(timing.origin, timing.coming(bars)) for timing in timings]
        end = max(ends[-1] for ends in own)
        union = np.unique(np.concatenate([timing.coming_until(end) for timing in timings]))
        for timing, ends in zip(timings, own, strict=True):
            ticks[rows.searchsorted(timing.rows)] = union.searchsorted(ends, "right")
    return ticks


def shared_closes(windows: Windows, cohort: Cohort, bars: int = DEPENDENCE_BARS + 1) -> np.ndarray:
    """[series, bar] at those of their last stamps that all markets share. NaN before a series' first."""
    ages = _ages(windows, cohort, bars)
    return np.where(ages < 0, np.nan, windows.close[windows.ends[:, None] - 1 - ages.clip(0)])


def shared_returns(windows: Windows, cohort: Cohort, skipped: np.ndarray | None = None) -> np.ndarray:
    """The log returns of those, less any bar in which one of a series' own last returns is `skipped`."""
    returns = np.diff(np.log(shared_closes(windows, cohort)))
    if skipped is None or not skipped.any():
        return returns
    since = np.pad(skipped[:, ::-1].cumsum(1), ((0, 0), (1, 0)))
    return returns[:, ~np.diff(np.take_along_axis(since, _ages(windows, cohort, since.shape[1]), 1)).any(0)]


def _ages(windows: Windows, cohort: Cohort, bars: int) -> np.ndarray:
    """[series, shared stamp]: how many of its bars ago each series last closed by then, or else -1."""
    ends = [timing.clock.ends(timing.axis.stamps[-bars:], timing.axis) for timing in cohort.timings]
    markets = defaultdict(list)
    for timing, own in zip(cohort.timings, ends, strict=True):
        markets[timing.market].append(own)
    shared = reduce(np.intersect1d, (reduce(np.union1d, own) for own in markets.values()))
    shared = shared[shared <= min(timing.origin for timing in cohort.timings)]
    ages = np.full((len(windows), len(shared)), -1)
    for timing, own in zip(cohort.timings, ends, strict=True):
        seen = own.searchsorted(shared, "right")
        ages[timing.rows] = np.where(seen > 0, len(own) - seen, -1)
    return ages


def earlier_bars(windows: Windows, panel: Panel) -> Panel | None:
    """A copy of the closes before each window, to its first. A correlation needs more than a model reads."""
    wanted = DEPENDENCE_BARS + 1 - (windows.ends - windows.starts)
    if len(windows) < 2 or wanted.max() <= 0:
        return None
    place = dict(zip(panel.ids, range(len(panel.ids)), strict=True))
    series = np.fromiter(map(place.__getitem__, windows.item_ids), np.int64)
    floors = panel.offsets[series]
    firsts = np.frombuffer(b"".join([axis.recent[:8] for axis in windows.axes]), np.int64)[windows.axis_of]
    firsts = native().search_runs(panel.ticks, floors, panel.offsets[series + 1], firsts)
    starts = np.clip(firsts - wanted, floors, firsts)
    if not (short := starts < firsts).any():
        return None
    columns = [panel.stamps.view(np.float64), panel.close]
    (stamps, close), offsets = native().gather_runs(columns, starts, firsts + short, thread_count())
    return Panel(windows.item_ids, offsets, stamps.view(panel.stamps.dtype), panel.dtype, close, {})


def lengthened(windows: Windows, earlier: Panel | None) -> Windows:
    """Closes alone, and unchecked: a split among them is one outlier of thousands."""
    if earlier is None:
        return windows
    unsound = np.append(-1, np.flatnonzero(~(np.isfinite(earlier.close) & (earlier.close > 0))))
    stops = earlier.offsets[1:]
    starts = np.maximum(earlier.offsets[:-1], unsound[unsound.searchsorted(stops) - 1] + 1)
    numbers: dict[tuple[bytes, int], int] = {}
    axes: list[TimeAxis] = []
    closes: list[np.ndarray] = []
    axis_of, counts = [], windows.ends - windows.starts + (stops - 1 - starts).clip(0)
    for row, (start, stop) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
        own, before = (
            windows.close[windows.starts[row] : windows.ends[row]],
            slice(start, max(stop - 1, start)),
        )
        closes += [earlier.close[before] * (own[0] / earlier.close[stop - 1]), own] if stop > start else [own]
        if (key := (earlier.stamps[before].tobytes(), windows.axis_of[row])) not in numbers:
            numbers[key], axis = len(axes), windows.axis(row)
            recent = key[0] + axis.recent
            axes.append(TimeAxis.of(recent, max(recent, axis.whole, key=len), *axis[2:-1]))
        axis_of.append(numbers[key])
    ends, close = counts.cumsum(), np.concatenate(closes)
    return Windows(
        windows.item_ids, close, {}, ends - counts, ends, axes, np.array(axis_of), None, windows.events
    )


def cohorts_of(histories: Sequence[History]) -> list[Cohort]:
    """Every series is in one. The largest comes first."""
    cohorts: list[Cohort] = []
    ends: list[dict[Hashable, Timing]] = []
    for timing in sorted(
        _timings(Windows.of(histories)), key=lambda own: (-len(own.rows), -own.origin, -len(own.ends))
    ):
        for cohort, others in zip(cohorts, ends, strict=True):
            if all(map(timing.is_level_with, others.values())) and timing.shares_bars_with(cohort.timings[0]):
                break
        else:
            cohorts.append(cohort := Cohort([]))
            ends.append(others := {})
        cohort.timings.append(timing)
        others[timing.origin, timing.overdue, timing.market] = timing
    return sorted(cohorts, key=lambda cohort: -len(cohort.rows))


def strays_of(histories: Sequence[History], cohorts: Sequence[Cohort], rows: np.ndarray) -> dict[str, str]:
    """Those of `rows` that lie outside the cohort that holds the most of them, each with the reason."""
    if len(cohorts) == 1:
        return {}
    wanted, windows = set(rows.tolist()), Windows.of(histories)
    held = [[own for own in cohort.timings if wanted.intersection(own.rows)] for cohort in cohorts]
    main = max(held, key=lambda timings: sum(len(wanted.intersection(own.rows)) for own in timings))

    def last_bar(timing: Timing) -> str:
        return str(stamp_text(windows.axis(timing.rows[0]).index[-1:])[0])

    strays: dict[str, str] = {}
    for timing in (own for timings in held if timings is not main for own in timings):
        rival = next((other for other in main if not timing.is_level_with(other)), None)
        if rival is None or not timing.shares_bars_with(rival):
            reason = "its bars cover other spans of time than the others'"
        else:
            reason = f"its last bar is at {last_bar(timing)}, and the others' at {last_bar(rival)}"
        strays |= {windows.item_ids[row]: reason for row in timing.rows if row in wanted}
    return strays


def _timings(windows: Windows) -> list[Timing]:
    """In the order of their first series."""
    timings: dict[Hashable, Timing] = {}
    for axis, rows in sorted(
        zip(windows.axes, windows.rows_by_axis(), strict=True), key=lambda own: own[1][0]
    ):
        if (key := (axis.recent, axis.calendar, axis.hint)) not in timings:
            clock = _Clock.of(axis)
            late = _MOST_LATE if axis.dated and not clock.by_date else 0
            overdue = int(clock.ends(axis.future(1 + late), axis)[-1])
            timings[key] = Timing(
                [], clock.ends(axis.stamps[-DEPENDENCE_BARS - 1 :], axis), overdue, axis, clock
            )
        timings[key].rows[:] = sorted([*timings[key].rows, *rows.tolist()])
    return list(timings.values())


class _Clock(NamedTuple):
    market: Market | None = None
    by_date: bool = False
    lag: int = 0

    @classmethod
    def of(cls, axis: TimeAxis) -> "_Clock":
        if axis.run or not axis.dated:
            return cls(axis.run and axis.run.market, axis.dated)
        schedule = axis.schedule
        return cls(schedule.market, not schedule.intraday, int(schedule.lag // np.timedelta64(1, "us")))

    def ends(self, stamps: np.ndarray, axis: TimeAxis) -> np.ndarray:
        if not self.by_date:
            return stamps.view(np.int64) + self.lag
        if axis.zone:
            local = pd.DatetimeIndex(as_axis(stamps, axis.zone))
            local = local.tz_convert(self.market.zone) if self.market and not local.is_normalized else local
            stamps = instants(local.tz_localize(None))
        # A bar that is stamped at its start lies mostly on the date of its middle.
        return (stamps.view(np.int64) + self.lag // 2) // MICROSECONDS_A_DAY
