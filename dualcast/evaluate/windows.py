"""Which (series, origin) pairs a backtest forecasts.

Origins lie on an even grid over the whole period. A cap on windows first thins the series of each date, and
only then the dates, because an interval's width depends on the dates far more than on the series.
"""

import logging
import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from dualcast.data.checks import ENOUGH, Fault, findings
from dualcast.data.histories import Built, WindowBuilder
from dualcast.display import terminal_text
from dualcast.errors import InputError
from dualcast.evaluate.inference import dates_covered
from dualcast.evaluate.panel import HORIZONS, LEVELS, Panel, Settings
from dualcast.evaluate.timing import ExecutionPrices

CROSS_SECTION = 10
"""Series kept on each date before dates are thinned."""
DATES_FIRST = 40
"""Under a very small cap, this many dates come before the cross-section."""
TIMES_OF_DAY = 12
"""Intraday origins must cycle through at least this many, since volatility follows the clock."""
MAX_STEPS = 5_000_000
"""Windows times the horizon. At the limit one model's forecasts take 600 MB."""
MOST_WARNINGS = 5
_CHECKED_AT_ONCE = 256

log = logging.getLogger("dualcast")


@dataclass(frozen=True)
class Windows:
    """Windows in order of origin. Each array has one entry per window."""

    market: Panel
    horizon: int
    stride: int
    """Bars between origins."""
    rebalance: int
    """Bars between the origins on which portfolios trade."""
    available: int
    """The windows that there were to choose from."""
    series: np.ndarray
    position: np.ndarray
    """The origin's index in its own series."""
    origin: np.ndarray
    """The origin's bar on the market's axis."""
    traded: np.ndarray
    refused: int = 0
    """The sampled windows that were left out for a fault in their history."""
    tape: ExecutionPrices | None = None
    """With `as_of` at the open: the prices at which their forecasts can be acted on."""

    def __len__(self) -> int:
        return len(self.series)

    @cached_property
    def bars(self) -> np.ndarray:
        """The market's bar at the origin and at each step, [window, 1 + step]; -1 once a series has ended."""
        return np.concatenate([*(series.bars for series in self.market.series), [-1]])[self._rows]

    @cached_property
    def prices(self) -> np.ndarray:
        """The price at the origin and at each step, [window, 1 + step]; NaN once a series has ended."""
        return self.market.realised.prices(self._rows[:, 0] + 1, self._rows)

    def built(self, rows: np.ndarray, context: int, builder: WindowBuilder) -> Built:
        return self.market.windows(builder, self.series[rows], self.position[rows], context)

    @property
    def scored(self) -> np.ndarray:
        return self.bars[:, -1] >= 0

    @cached_property
    def entry(self) -> tuple[np.ndarray, np.ndarray]:
        """The price from which each forecast's call is judged, and the first step whose close follows it.

        A forecast that knows the night's news cannot earn the night's move, so its entry is on the tape.
        """
        price, step = self.prices[:, 0].copy(), np.ones(len(self), np.intp)
        if self.tape is not None:
            for row, (series, position) in enumerate(zip(self.series, self.position, strict=True)):
                slot, quote = self.tape.first(series, position, self.origin[row])
                price[row] = quote * (price[row] / self.market.outcomes[series][position])
                step[row] = (slot + 1) // 2 - position
        return price, step

    def earned(self, horizon: int) -> np.ndarray:
        """For each scored window, the return from its entry to that step; NaN if the entry is no earlier."""
        price, step = self.entry
        return np.where(step <= horizon, self.prices[:, horizon] / price - 1, np.nan)[self.scored]

    def overlap(self, horizon: int) -> float:
        """How many successive origins a window covers. Series that skip bars of the market cover more."""
        starts, ends = self.origin[self.scored], self.bars[self.scored, horizon]
        on_grid = float(np.quantile(ends - starts, 0.75)) / self.stride
        # Where news is sparse, most of the grid is empty.
        return max(min(on_grid, dates_covered(starts, ends)), 1.0)

    @cached_property
    def _rows(self) -> np.ndarray:
        ends = self.market.ends(self.series, self.position)
        return self.market.realised.rows(self.series, ends, np.arange(1 + self.horizon))


def origin_range(market: Panel, settings: Settings) -> range:
    """The bars from the first at which a series has enough history to the last with a whole target."""
    needed = settings.min_history + settings.horizon
    long_enough = [series.bars for series in market.series if len(series.bars) >= needed]
    if not long_enough:
        longest = max((len(series.bars) for series in market.series), default=0)
        until = "" if settings.end is None else f" up to {settings.end}"
        raise InputError(
            f"a backtest needs a series of {needed} prices ({settings.min_history} of history and "
            f"{settings.horizon} to forecast), and the longest has {longest}{until}: "
            "lower --horizons or --min-history"
        )
    first = min(bars[settings.min_history - 1] for bars in long_enough)
    last = max(bars[-1 - settings.horizon] for bars in long_enough)
    if settings.start is not None and (first := max(first, market.first_bar_from(settings.start))) > last:
        raise InputError(
            f"the last origin with {settings.horizon} bars after it is {market.when(last)}, before the start "
            f"{settings.start}: set an earlier --start, a later --end or shorter --horizons"
        )
    return range(first, last + 1)


def spacing(origins: int, series: int, cap: int, bars_per_day: int = 1) -> tuple[int, int]:
    """The bars between origins, and the series to take at each, that fit under the cap."""
    wanted = min(series, _cross_section(cap))
    stride = _round_the_clock(math.ceil(origins / (cap // wanted)), bars_per_day)
    return stride, min(series, cap // math.ceil(origins / stride))


def sparse_spacing(open_series: np.ndarray, cap: int, bars_per_day: int = 1) -> tuple[int, int]:
    """The same where each origin has only its `open_series`, which may be few or none."""

    def taken(stride: int, width: int) -> int:
        return int(np.minimum(open_series[_first_busy(open_series, stride)], width).sum())

    stride, wanted = 1, _cross_section(cap)
    while taken(stride, wanted) > cap:
        stride = _round_the_clock(math.ceil(1.05 * stride), bars_per_day)
    return stride, bisect_right(range(1, open_series.max() + 1), cap, key=partial(taken, stride))


def _cross_section(cap: int) -> int:
    return min(CROSS_SECTION, max(cap // DATES_FIRST, 1))


def _round_the_clock(stride: int, bars_per_day: int) -> int:
    while bars_per_day // math.gcd(stride, bars_per_day) < min(bars_per_day, TIMES_OF_DAY):
        stride += 1
    return stride


def sample_windows(
    market: Panel,
    origins: range,
    settings: Settings,
    allowed: list[np.ndarray] | None = None,
    as_in_0_1: bool = False,
) -> Windows:
    """Choose windows without looking at any price, among the `allowed` bars of each series.

    Trading dates take the first series of one shuffled order, so that sampling causes no turnover, and take
    them whether or not they are about to end. The dates between take the series that have been used least.
    If by default there are none between, half of each date's windows do. `as_in_0_1` makes that release's
    choice instead, which its saved batches hold.
    """
    candidates = [series.bars[settings.min_history - 1 :] for series in market.series]
    if allowed is not None:
        candidates = [
            bars[own[settings.min_history - 1 :]] for bars, own in zip(candidates, allowed, strict=True)
        ]
        inside = [bar for bar in np.unique(np.concatenate(candidates)).tolist() if bar in origins]
        if not inside:
            wanted = {
                "recent news about its series": settings.news_within is not None and "--news-within",
                "an event ahead": settings.events_within and "--events-within",
            }
            what, options = zip(*((key, option) for key, option in wanted.items() if option), strict=True)
            raise InputError(
                f"no origin has {' and '.join(what)}: raise {' or '.join(options)}, or widen the dates"
            )
        origins = range(inside[0], inside[-1] + 1)
    counts = np.array([np.diff(bars.searchsorted([origins.start, origins.stop]))[0] for bars in candidates])
    listed = int(np.count_nonzero(counts))
    open_series = np.bincount(np.concatenate(candidates), minlength=origins.stop)
    if allowed is None:
        stride, width = spacing(len(origins), listed, settings.windows, market.bars_per_day)
    else:
        stride, width = sparse_spacing(open_series[origins], settings.windows, market.bars_per_day)
    most = MAX_STEPS * len(LEVELS) // len(settings.levels) // settings.horizon
    if min(settings.windows, counts.sum()) > most:
        more = " with these quantiles" * (len(settings.levels) > len(LEVELS))
        raise InputError(f"at horizon {settings.horizon}{more}, --windows is at most {most}")
    shortest = 16 if as_in_0_1 and settings.horizons == HORIZONS else settings.horizons[0]
    dates_per_trade = max(round(min(settings.rebalance or shortest, len(market.stamps)) / stride), 1)
    held = width
    if dates_per_trade == 1 and width < listed and settings.rebalance is None:
        dates_per_trade, held = (2, width) if as_in_0_1 or width == 1 else (1, -(-width // 2))

    grid = origins.start + _first_busy(open_series[origins.start : origins.stop], stride)
    trading = np.isin(np.arange(len(grid)), _first_busy(open_series[grid], dates_per_trade))
    position = np.stack([series.bars.searchsorted(grid) for series in market.series], axis=1)
    quoted = np.stack([np.isin(grid, bars) for bars in candidates], axis=1)
    complete = position + settings.horizon < [len(series.bars) for series in market.series]

    rng = np.random.default_rng(settings.seed)
    priority = rng.permutation(len(market.series))
    uses = np.zeros(len(market.series))
    chosen, traded = np.zeros((2, *quoted.shape), bool)
    for date in range(len(grid)):
        room = width
        if trading[date]:
            eligible = np.flatnonzero(quoted[date])
            traded[date, eligible[np.argsort(priority[eligible])[:held]]] = True
            chosen[date], room = traded[date], width - held
        if room:
            eligible = np.flatnonzero(quoted[date] & complete[date] & ~chosen[date])
            chosen[date, eligible[np.argsort((uses + rng.random(len(uses)))[eligible])[:room]]] = True
        uses += chosen[date]
    if not (chosen & complete).any():
        raise InputError("no sampled origin has a whole target after it: raise --windows or widen the dates")

    dates, series = np.nonzero(chosen)
    return Windows(
        market=market,
        horizon=settings.horizon,
        stride=stride,
        rebalance=stride * dates_per_trade,
        available=int(counts.sum()),
        series=series,
        position=position[dates, series],
        origin=grid[dates],
        traded=traded[dates, series],
    )


def _first_busy(open_series: np.ndarray, period: int) -> np.ndarray:
    """In each period, the first index at which nearly as many series are open as at any in that period.

    That is the period's start, unless calendars differ: coins trade on a Saturday, and shares do not.
    """
    periods = np.pad(open_series, (0, -len(open_series) % period)).reshape(-1, period)
    busy = periods >= 0.9 * periods.max(axis=1, keepdims=True)
    return period * np.arange(len(periods)) + busy.argmax(axis=1)


def sound_windows(windows: Windows, contexts: set[int], settings: Settings) -> Windows:
    """Those in which every model has a history. What a target holds is named, and never leaves one out."""
    _name_faults(windows, min(max(contexts), ENOUGH))
    builder = WindowBuilder(jumps=settings.jumps)
    reasons: dict[int, str] = {}
    for context in sorted(contexts):
        least = min(context, settings.min_history)
        for rows in np.split(
            np.arange(len(windows)), range(_CHECKED_AT_ONCE, len(windows), _CHECKED_AT_ONCE)
        ):
            passed, failures, _ = windows.built(rows, context, builder)
            reasons |= {int(rows[at]): reason for at, reason in failures.items()}
            counts, rows = passed.ends - passed.starts, np.delete(rows, list(failures))
            for at in np.flatnonzero(counts < least):
                reasons[int(rows[at])] = f"it has {counts[at]} sound prices, and --min-history is {least}"
    if not reasons:
        return windows
    kept, first = ~np.isin(np.arange(len(windows)), list(reasons)), min(reasons)
    example = f"{terminal_text(windows.market.series[windows.series[first]].item_id)}: {reasons[first]}"
    if not windows.scored[kept].any():
        raise InputError(f"no window has a sound history. {example}")
    log.warning("%d of %d windows are left out for their history. %s", len(reasons), len(windows), example)
    columns = {name: getattr(windows, name)[kept] for name in ("series", "position", "origin", "traded")}
    return replace(windows, refused=len(reasons), **columns)


def _name_faults(windows: Windows, context: int) -> None:
    """In each series from its first history on. A price of zero or less could not even be scored."""
    faults = []
    numbers, firsts = np.unique(windows.series, return_index=True)
    for number, position in zip(numbers, windows.position[firsts], strict=True):
        track, start = windows.market.tracks[number], max(position + 1 - context, 0)
        name = terminal_text(track.item_id)
        for finding in findings(track):
            if finding.fault is Fault.PRICE and finding.first >= position:
                raise InputError(
                    f"{name} has a price of {track.close[finding.first]:g} at {track.when(finding.first)}, "
                    "and returns need positive prices: remove that row, or move --start or --end past it"
                )
            if finding.stop > start:
                faults.append(f"{name}: {finding.text}")
    for fault in faults[:MOST_WARNINGS]:
        log.warning("%s", fault)
    if len(faults) > MOST_WARNINGS:
        log.warning("and %d more such faults; `dualcast inspect` lists them", len(faults) - MOST_WARNINGS)
