"""Which prices of a series are implausible: bad ticks, wrong ranges and splits.

Closes are positive and finite, and the other columns are NaN where unknown. Sizes are absolute log returns.
bench/checks.py measures the thresholds, and csrc/screen.cpp must doubt whatever these rules find.
"""

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

import numpy as np

RATIOS = np.array([1.5, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 25, 30, 40, 50, 100, 1e3, 1e4, 1e5, 1e6])
"""Those of splits, and from 100 on those of units."""

_NEARBY, _RECENT = 32, 8
"""The bars before a fault that show what is usual, and those that show whether it came out of a calm."""
_EXTREME, _ALONE = 15, 4
"""A fault is so many times the usual move, and so many times any recent one."""
_SMALLEST_TICK, _GROSS = 0.002, np.log(1.8)
_BUSY = 3
_OUTSIDE = 1.02
"""A settlement price or a rounded one may lie this far outside its bar."""
_WIDE = 1.25
_LONGEST_RUN = 16
"""More closes than this in a row outside their bars are on another basis, and not wrong."""
_SMALLEST_JUMP, _ANY_RATIO = np.log(1.4), np.log(5.5)


class Bars(NamedTuple):
    close: np.ndarray
    open: np.ndarray
    high: np.ndarray
    low: np.ndarray
    volume: np.ndarray

    def take(self, rows: np.ndarray) -> "Bars":
        """Some rising rows."""
        return self if len(rows) == len(self.close) else Bars(*(column[rows] for column in self))


class Jump(NamedTuple):
    bar: int
    """The first at the new level."""
    factor: float
    """What brings the earlier prices to that level."""
    ratio: float | None
    """The one of RATIOS that it fits."""
    certain: bool


def bad_ticks(bars: Bars) -> list[tuple[int, int]]:
    """The first bar and the stop of the narrowest spikes. A real one comes in a storm or on heavy volume."""
    moves = np.diff(np.log(bars.close))
    sizes, found = np.abs(moves), list[tuple[int, int]]()
    for width in (1, 2, 3) if sizes.max(initial=0) > _GROSS else (1,):
        size = np.minimum(sizes[width:], sizes[:-width])
        least = _SMALLEST_TICK if width == 1 else _GROSS
        undone = np.flatnonzero(size > np.maximum(4 * np.abs(moves[width:] + moves[:-width]), least))
        for at in undone[size[undone] > _EXTREME * _usual(sizes, undone)].tolist():
            calm = sizes[max(at - _RECENT, 0) : at].max(initial=0) < sizes[at] / _ALONE
            apart = not found or at >= found[-1][1]
            if apart and calm and (sizes[at] > _GROSS or not _surge(bars.volume, at + 1) > _BUSY):
                found.append((at + 1, at + 1 + width))
        if found:
            break
    return found


def wrong_ranges(bars: Bars) -> np.ndarray:
    """Whether each bar's open, high and low contradict each other, or span far more than anything nearby."""
    known = ~np.isnan(bars.high + bars.low)
    top, bottom = np.fmax(bars.high, bars.open), np.fmin(bars.low, bars.open)
    wrong = known & ((np.fmax(top, bars.low) > _OUTSIDE * bars.high) | (bars.low > _OUTSIDE * bottom))
    wrong |= known & ~((bottom > 0) & (top < np.inf))
    with np.errstate(all="ignore"):
        spans = (bars.high / bars.low)[1:]  # a listing's first bar is often wide, and is never read
    if not len(wide := np.flatnonzero(spans > _WIDE)):
        return wrong
    sizes, widths = np.abs(np.diff(np.log(bars.close))), np.log(spans.clip(1))
    for at in wide[widths[wide] > _EXTREME * _usual(sizes, wide)].tolist():
        storm = min(_ALONE * sizes[max(at - _RECENT, 0) : at + 1].max(), np.log(3) + 2 * sizes[at])
        # Flash crashes have spanned up to 1.8-fold on 2.5 times the usual volume.
        trading = 0.75 * np.log(_surge(bars.volume, at + 1))
        wrong[at + 1] |= widths[at] > np.fmax(storm, trading)
    return wrong


def strays(bars: Bars) -> Iterator[tuple[int, int, bool]]:
    """Runs of closes far outside their bars: the first, the stop, and whether the closes are to blame.

    Where only the close is adjusted, every close lies outside its bar, but in the same place as its
    neighbours do. So each is compared with the one before. The side that jumped away is the wrong one.
    """
    rows = np.flatnonzero(~np.isnan(bars.high + bars.low))
    if len(rows) < 2 or not ((bars.close > bars.high) | (bars.close < bars.low)).any():
        return
    logs = np.log(bars.close)
    above, below = logs[rows] - np.log(bars.high[rows]), np.log(bars.low[rows]) - logs[rows]

    def apart(these: np.ndarray | int, those: np.ndarray | int) -> np.ndarray:
        return np.asarray(np.maximum(above[these] + below[those], below[these] + above[those]))

    each, least, free = np.arange(len(rows)), np.log(_OUTSIDE), 0
    neighbour = np.abs(each - 1)
    distance = np.minimum(apart(each, neighbour), np.maximum(above, below))
    for at in np.flatnonzero(distance > least).tolist():
        later = each[at + 1 : at + 1 + _LONGEST_RUN]
        back = later[apart(later, neighbour[at]) <= least]
        if at < free or (not len(back) and len(later) == _LONGEST_RUN):
            continue
        end = back[0] if len(back) else len(rows)
        first, stop = int(rows[at]), int(rows[end - 1]) + 1
        side = np.sign(above[at] + below[neighbour[at]] - below[at] - above[neighbour[at]])
        steps = [
            logs[own] - logs[beside]
            for own, beside in ((first, first - 1), (stop - 1, stop))
            if 0 <= beside < len(logs)
        ]
        usual = _usual(np.abs(np.diff(logs)), np.array([max(first - 1, 0)]))[0]
        far = distance[at] > min(3 * usual, 0.1)
        blamed = far and bool(steps) and all(side * step > distance[at] / 2 for step in steps)
        if blamed or (end == at + 1 and (end == len(rows) or apart(at, end) > least)):
            yield first, stop, bool(blamed)
            free = end + 1


def jumps(bars: Bars, days: np.ndarray) -> Iterator[Jump]:
    """A split falls between two bars, at a round ratio. A crash seldom does, and multiplies the volume."""
    moves = np.diff(np.log(bars.close))
    sizes = np.abs(moves)
    large = np.flatnonzero(sizes > _SMALLEST_JUMP)
    for at, usual in zip(large.tolist(), _usual(sizes, large), strict=True):
        bar, falls = at + 1, moves[at] < 0
        if usual == sizes[at] and np.count_nonzero(sizes) == 1:
            usual = 0.0  # a peg's only move is not its usual one
        # A session's first bar is always busy, so an intraday volume says nothing of a split.
        daily = median(np.diff(days[max(bar - _RECENT, 0) : bar + 1]).tolist()) > 0.8
        surge = _surge(bars.volume, bar) if daily else np.nan
        body = _body(bars, bar)
        quiet = sizes[at] > _ANY_RATIO if np.isnan(surge) else surge < _BUSY and sizes[at] > 20 * usual
        # With no trading to show for a move within the bar, its open is stale.
        opened = not (np.isnan(body) or (quiet and abs(body) > sizes[at] / 2))
        size = sizes[at] - np.sign(moves[at]) * body if opened else sizes[at]
        beside = abs(body) if opened else max(sizes[max(at - 1, 0) : at].sum(), sizes[bar : bar + 1].sum())

        ratio = float(RATIOS[np.abs(np.log(RATIOS) - size).argmin()])
        misfit = abs(np.log(ratio) - size)
        fits = misfit <= (max(4 * usual, 0.03) if size > _ANY_RATIO else np.clip(12 * usual, 0.1, 0.2))
        fold = ratio if fits else float(np.exp(size))
        surge /= fold if falls or fold >= 100 else 1
        earlier = sizes[max(at - _NEARBY, 0) : at].max(initial=0)
        if ratio < 2:
            # Real falls of a third are too common to refuse, unless the volume shows that nothing happened.
            real = misfit > 0.034 or size < 10 * usual or surge > _BUSY or beside > max(5 * usual, size / 12)
            certain = surge > 0 and earlier < size / _ALONE
        else:
            # One bar in 400 trades 6 times the usual volume, and one in 1,000 moves 14 times as far.
            real = not (fits or size > _ANY_RATIO) or size < 5 * usual or surge > 2 * _BUSY
            real |= not opened and beside > max(14 * usual, size / 7)
            calm = beside + misfit * fits < size / 4 and earlier < size / 2.5 and size > 10 * usual
            certain = calm or (opened and surge > 0)
        if not real:
            sizes[at] *= not certain
            yield Jump(bar, 1 / fold if falls else fold, ratio if fits else None, bool(certain))


def _body(bars: Bars, bar: int) -> float:
    """The log return from a bar's open to its close. NaN if the open is unknown or on another basis."""
    close, opened, high, low, _ = (column[bar] for column in bars)
    if np.isnan(high + low):
        high, low = 2 * opened, opened / 2
    return float(np.log(close / opened)) if low / _OUTSIDE <= close <= high * _OUTSIDE else np.nan


def _usual(sizes: np.ndarray, at: np.ndarray) -> np.ndarray:
    """The median of the moves before each of `at`, less those of zero. Early on, the first moves stand in."""
    if not len(at):
        return np.empty(0)
    nearby = sizes[np.maximum(at - _NEARBY, 0)[:, None] + np.arange(_NEARBY) % len(sizes)]
    nearby.sort()
    usual = nearby[np.arange(len(at)), (_NEARBY - 1 + (nearby == 0).sum(1)) // 2]
    for which in np.flatnonzero(usual == 0):
        # On a coarse tick a price seldom moves. Its earlier moves show the tick, or else this one does.
        earlier = sizes[: at[which]]
        earlier = earlier[earlier > 0]
        usual[which] = np.median(earlier) if len(earlier) else min(sizes[at[which]], _GROSS) / _EXTREME
    return usual


def _surge(volume: np.ndarray, bar: int) -> float:
    """A bar's volume over the usual one. NaN if either is unknown."""
    before = volume[max(bar - _NEARBY, 0) : bar]
    before = before[before > 0]
    return float(volume[bar] / median(before.tolist())) if volume[bar] > 0 and len(before) else np.nan
