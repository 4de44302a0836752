"""Faults in a series' prices and stamps, and what a forecast, a backtest or training does about each.

A rule sees only the bars that it is given, which end at the origin, and of those only a fault's neighbours.
"""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dualcast.data.calendar.spacing import as_axis, hole_limit, holes, in_days, is_even, size_changes
from dualcast.data.stamps import stamp_text
from dualcast.errors import InputError
from dualcast.grammar import JUMPS, MIN_PRICES

MARGIN = 64
"""The bars before a history that the rules look at."""
ENOUGH = 257
"""With this many prices since a jump or a bad price, a history starts after it and does not fail."""

_NEARBY = np.arange(32)
"""The usual move at a bar is the median of so many moves before it, less those of zero."""
_TICK, _SMALLEST_TICK = 15, 0.002
_JUMP, _SMALLEST_JUMP = 10, np.log(1.4)
_RATIOS = np.array([1.5, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 25, 30, 40, 50, 100, 1e3, 1e4, 1e5, 1e6])
_ANY_RATIO = np.log(5)
_GROSS = np.log(1.8)
_ALONE = 4
"""A fault is this many times as large as any move shortly before it."""
_FLAT = 4
"""Moves of zero in a row that may have been filled in."""
_LONGEST_HALT = 365


class Track(NamedTuple):
    """One series' bars as arrays, oldest first."""

    item_id: str
    stamps: np.ndarray
    """As `instants` gives them."""
    dtype: Any
    """That of their index, which carries the zone."""
    close: np.ndarray
    fields: Mapping[str, np.ndarray]
    """Those of open, high, low and volume that it has."""

    def take(self, rows: slice | np.ndarray) -> "Track":
        fields = {name: values[rows] for name, values in self.fields.items()}
        return Track(self.item_id, self.stamps[rows], self.dtype, self.close[rows], fields)

    def axis(self, rows: slice = slice(None)) -> pd.Index:
        """A copy, since a view would lead back to the bars after an origin."""
        return as_axis(self.stamps[rows].copy(), getattr(self.dtype, "tz", None))

    def when(self, at: int) -> str:
        return str(stamp_text(self.axis(slice(at, at + 1)))[0])


class Fault(Enum):
    PRICE = auto()
    TICK = auto()
    JUMP = auto()
    DOUBT = auto()
    """A move that is as likely to be real as to be a split."""
    HOLE = auto()
    FILL = auto()
    RESIZED = auto()
    STALE = auto()


_BREAKS = (Fault.HOLE, Fault.FILL, Fault.RESIZED, Fault.STALE)


class Finding(NamedTuple):
    fault: Fault
    first: int
    stop: int
    """The bars from `first` to before `stop` are at fault. If there are none, it is the move into `stop`."""
    text: str
    factor: float | None = None
    """What would bring the earlier prices into line with the later ones."""


class Checked(NamedTuple):
    track: Track
    """The bars that a forecast uses."""
    notes: list[str]
    failure: str | None = None


def check_jumps(jumps: str | None) -> None:
    if jumps is not None and jumps not in JUMPS:
        raise InputError(f"jumps must be one of {', '.join(JUMPS)}; got {jumps!r}")


def checked(track: Track, context: int, jumps: str | None) -> Checked:
    """The last `context` sound prices of a series that ends at the origin, or why it has too few."""
    still = int((track.close[::-1] != track.close[-1]).argmax())
    reach = max(context, still) + MARGIN
    repeats = np.count_nonzero(np.diff(track.close[-reach:]) == 0)  # they may yet be left out
    track = track.take(slice(-reach - repeats, None))
    found, notes = findings(track), []
    kept, mends = _sound(track, found), []
    fatal = (Fault.PRICE, Fault.JUMP) if jumps is None else (Fault.PRICE,)
    old = [finding for finding in found if finding.fault in fatal and kept[finding.stop :].sum() >= ENOUGH]
    for finding in reversed([finding for finding in found if finding.fault in _BREAKS or finding in old]):
        if finding.stop <= np.flatnonzero(kept)[-context:][0]:
            break
        if (since := int(kept[finding.stop :].sum())) >= MIN_PRICES:
            notes.append(f"{finding.text}, so only the {since} prices since then are used")
            kept[: finding.stop] = False
        elif finding.factor is not None:
            notes.append(f"{finding.text}; few prices follow, so earlier ones are scaled to join them")
            kept[finding.first : finding.stop] = False
            mends.append(finding)
        else:
            more = f"; {since} prices follow, and a forecast needs {MIN_PRICES}" if since else ""
            return Checked(track, [], finding.text + more)

    rows = np.flatnonzero(kept)[-context:]
    for fault, first, stop, text, _ in reversed(found):
        if fault is Fault.PRICE and first >= rows[0]:
            advice = "remove that row, or choose an origin whose history avoids it"
            return Checked(track, [], f"{text}, and log returns need positive, finite prices; {advice}")
        if fault is Fault.TICK and first > rows[0]:
            notes.append(f"{text}; it is left out")
        elif fault is Fault.DOUBT and stop > rows[0] and jumps is None:
            notes.append(f"{text}; it is taken as real, unless you pass --jumps adjust")
        elif fault is Fault.JUMP and stop > rows[0] and jumps is None:
            return Checked(track, [], f"{text}; pass --jumps adjust if so, or --jumps keep if it is real")
    if len(rows) < min(MIN_PRICES, context):
        return Checked(track, [], f"it has {len(rows)} sound prices, and a forecast needs {MIN_PRICES}")
    adjusted = [finding for finding in _adjusted(found, jumps) if finding.stop > rows[0]]
    notes += [f"{finding.text}; earlier prices are adjusted" for finding in adjusted]
    return Checked(_scaled(track, mends + adjusted).take(rows), notes)


def stretches(track: Track, found: list[Finding], jumps: str | None) -> list[Track]:
    """A whole series, mended, in the pieces that a history may lie within."""
    if not found:
        return [track]
    kept, track = _sound(track, found), _scaled(track, _adjusted(found, jumps))
    cuts = set()
    for fault, first, stop, *_ in found:
        if fault in (*_BREAKS, Fault.PRICE) or (fault is Fault.JUMP and jumps is None):
            kept[first:stop] = False
            cuts.add(stop)
    rows = np.flatnonzero(kept)
    return [track.take(own) for own in np.split(rows, rows.searchsorted(sorted(cuts))) if len(own)]


def without_jumps(track: Track) -> np.ndarray:
    """A whole series' closes in their latest unit. That takes hindsight, so it is for outcomes alone."""
    return _scaled(track, _adjusted(findings(track), "adjust")).close


def doubtful(
    close: np.ndarray, fields: Mapping[str, np.ndarray], starts: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    """For each window of these columns, whether `findings` may fault its prices. It is far quicker than that.

    Windows may overlap, and none reads outside itself. Stamps are not judged: see `is_even`.
    """
    doubted, bounds = np.zeros(len(starts), bool), np.append(0, np.cumsum(ends - starts))
    if bounds[-1] > 1:
        rows = np.arange(bounds[-1]) + np.repeat(starts - bounds[:-1], ends - starts)
        doubted[list(_suspects(close[rows], bounds))] = True
    return doubted


def _suspects(close: np.ndarray, bounds: np.ndarray) -> set[int]:
    """Of series laid end to end, those whose prices `findings` may fault. It is far quicker than that."""
    with np.errstate(all="ignore"):
        logs = np.log(close)
        moves = logs[1:] - logs[:-1]
        moves[bounds[1:-1] - 1] = _SMALLEST_TICK / 2
        sizes = np.abs(moves)
        suspects = _ticks(moves, sizes, bounds).tolist()
    if not sizes.max() <= _SMALLEST_JUMP:
        suspects += np.flatnonzero(~(sizes <= _SMALLEST_JUMP)).tolist()
    if not sizes.all():
        still = np.flatnonzero(sizes == 0)
        suspects += still[_FLAT - 1 :][still[_FLAT - 1 :] - still[: 1 - _FLAT] == _FLAT - 1].tolist()
    return set((bounds.searchsorted(suspects, side="right") - 1).tolist()) if suspects else set()


def faults_of(track: Track) -> list[str]:
    """For an account of a whole series."""
    short = [f"it has {len(track.close)} prices, and a forecast needs {MIN_PRICES}"]
    return short * (len(track.close) < MIN_PRICES) + [finding.text for finding in findings(track)]


def findings(track: Track) -> list[Finding]:
    """Every fault of a series, oldest first."""
    if len(track.close) < 2 or (is_even(track.stamps) and not _suspects(track.close, _bounds(track.close))):
        return []
    close, days = track.close, in_days(track.stamps)
    priced = (close > 0) & (close < np.inf)
    found, listed = [], int((close != 0).argmax())
    if listed:
        found.append(Finding(Fault.FILL, 0, listed, f"its prices are 0 until {track.when(listed)}"))
    for at in (listed + np.flatnonzero(~priced[listed:])).tolist():
        found.append(Finding(Fault.PRICE, at, at + 1, f"its price at {track.when(at)} is {close[at]:g}"))
    for at in size_changes(days):
        found.append(Finding(Fault.RESIZED, at, at, f"its bars change in size at {track.when(at)}"))
    rows = np.flatnonzero(priced)
    if len(rows) > 2:
        while ticks := list(_bad_ticks(track, rows)):
            found += ticks
            rows = np.flatnonzero(priced & _sound(track, found))
        found += _holes(track, rows, days)
        explained = {finding.stop for finding in found if finding.fault in _BREAKS}
        found += [jump for jump in _jumps(track, rows, days) if jump.stop not in explained]
    return sorted(found, key=lambda finding: finding.stop)


def _bounds(series: np.ndarray) -> np.ndarray:
    return np.array([0, len(series)])


def _sound(track: Track, found: list[Finding]) -> np.ndarray:
    kept = np.ones(len(track.close), bool)
    for fault, first, stop, *_ in found:
        kept[first:stop] &= fault is not Fault.TICK
    return kept


def _adjusted(found: list[Finding], jumps: str | None) -> list[Finding]:
    return [finding for finding in found if jumps == "adjust" and finding.fault in (Fault.JUMP, Fault.DOUBT)]


def _scaled(track: Track, mends: list[Finding]) -> Track:
    """A split changes the number of shares too, and a change of unit does not."""
    prices, shares = np.ones((2, len(track.close)))
    for fault, _, stop, _, factor in mends:
        assert factor is not None
        prices[:stop] *= factor
        if fault is not Fault.HOLE and np.isclose(max(factor, 1 / factor), _RATIOS[_RATIOS < 100]).any():
            shares[:stop] /= factor
    fields = {name: own * (shares if name == "volume" else prices) for name, own in track.fields.items()}
    return track._replace(close=track.close * prices, fields=fields)


def _usual(sizes: np.ndarray, at: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The usual size of a move before each of `at`. Early in a series, its first moves stand in."""
    owner = bounds.searchsorted(at, side="right")
    first = bounds[owner - 1]
    count = bounds[owner] - 1 - first
    steps = _NEARBY if count.min() >= len(_NEARBY) else _NEARBY % count[:, None]
    nearby = sizes[np.maximum(at - len(_NEARBY), first)[:, None] + steps]
    nearby.sort()
    zeros = 0 if nearby[:, 0].all() else (nearby == 0).sum(1)
    usual = nearby[np.arange(len(at)), (len(_NEARBY) - 1 + zeros) // 2]
    for which in np.flatnonzero(usual == 0):
        # On a coarse tick a price seldom moves. Its earlier moves show the tick, or else this one does.
        earlier = sizes[first[which] : at[which]]
        earlier = earlier[earlier > 0]
        usual[which] = np.median(earlier) if len(earlier) else min(sizes[at[which]], _GROSS) / _TICK
    return usual


def _ticks(moves: np.ndarray, sizes: np.ndarray, bounds: np.ndarray, width: int = 1) -> np.ndarray:
    """The moves that are far beyond the usual, and are undone `width` bars later."""
    size = np.minimum(sizes[width:], sizes[:-width])
    least = _SMALLEST_TICK if width == 1 else _GROSS
    at = (size > np.maximum(4 * np.abs(moves[width:] + moves[:-width]), least)).nonzero()[0]
    return at[size[at] > _TICK * _usual(sizes, at, bounds)] if len(at) else at


def _bad_ticks(track: Track, rows: np.ndarray) -> Iterator[Finding]:
    """The narrowest that there are. A real spike comes amid other large moves, or with heavy trading."""
    close = track.close[rows]
    moves = np.diff(np.log(close))
    sizes = np.abs(moves)
    for width in (1, 2, 3):
        free = 0
        for at in _ticks(moves, sizes, _bounds(rows), width).tolist():
            calm = sizes[max(at - 8, 0) : at].max(initial=0) < sizes[at] / _ALONE
            if at >= free and calm and (sizes[at] > _GROSS or not _is_busy(track, rows[at + 1])):
                text = f"the price {close[at + 1]:.6g} at {track.when(rows[at + 1])} is a bad tick"
                between = f", between {close[at]:.6g} and {close[at + width + 1]:.6g}"
                yield Finding(Fault.TICK, rows[at + 1], rows[at + width] + 1, text + between)
                free = at + width + 1
        if free:
            return


def _holes(track: Track, rows: np.ndarray, days: np.ndarray) -> Iterator[Finding]:
    """Long spans with no bars, or with one price repeated in a series that otherwise moves."""
    close, days = track.close[rows], days[rows]

    def hole(last: int, resumed: int, lacks: str) -> Finding:
        text = f"it has no {lacks} between {track.when(rows[last])} and {track.when(rows[resumed])}"
        factor = close[resumed] / close[last] if days[resumed] - days[last] <= _LONGEST_HALT else None
        return Finding(Fault.HOLE, rows[last] + 1, rows[resumed], text, factor)

    for at in holes(days).tolist():
        yield hole(at - 1, at, "price")
    moved = close[1:] != close[:-1]
    edges = np.flatnonzero(np.diff(moved, prepend=True, append=True)).reshape(-1, 2)
    for first, last in edges[edges[:, 1] - edges[:, 0] >= _FLAT].tolist():
        around = moved[max(first - 16, 0) : first] if first else moved[last : last + 16]
        if len(around) < 2 or around.mean() < 0.75:
            continue
        if not first:
            text = (
                f"its price is {close[0]:.6g} until {track.when(rows[last])}, as if filled in before listing"
            )
            yield Finding(Fault.FILL, 0, rows[last], text)
        elif days[last] - days[first] > hole_limit(np.median(np.diff(days[first : last + 1]))):
            if last + 1 < len(rows):
                yield hole(first, last + 1, "new price")
            else:
                text = f"its price has stood at {close[-1]:.6g} since {track.when(rows[first])}"
                yield Finding(Fault.STALE, rows[first] + 1, len(track.close), f"{text}, as if it had ended")


def _jumps(track: Track, rows: np.ndarray, days: np.ndarray) -> Iterator[Finding]:
    """A split comes at a round ratio and on an ordinary day. A crash is seldom either."""
    close = track.close[rows]
    moves = np.diff(np.log(close))
    sizes = np.abs(moves)
    large = np.flatnonzero(sizes > _SMALLEST_JUMP)
    if not len(large):
        return
    for at, usual in zip(large.tolist(), _usual(sizes, large, _bounds(rows)), strict=True):
        size, bar, falls = sizes[at], rows[at + 1], moves[at] < 0
        ratio = _RATIOS[np.abs(np.log(_RATIOS) - size).argmin()]
        fits = abs(np.log(ratio) - size) <= np.clip(4 * usual, 0.03, size / 12)
        lone = usual == size and np.count_nonzero(sizes) == 1
        if (size < _JUMP * usual and not lone) or not (fits or size > _ANY_RATIO):
            continue
        fold = ratio if fits else np.exp(size)
        opened = track.fields["open"][bar] if "open" in track.fields else np.nan
        within = abs(np.log(opened / close[at + 1])) if opened > 0 else 0.0
        # A session's first bar is always busy, so an intraday volume says nothing of a split.
        daily = np.median(np.diff(days[max(bar - 8, 0) : bar + 1])) > 0.8
        busy = _is_busy(track, bar, fold if falls else 1.0) if daily else None
        beside = max(sizes[max(at - 1, 0) : at].sum(), sizes[at + 1 : at + 2].sum(), within)
        if busy or beside > max(5 * usual * (not lone), size / 12):
            continue
        if not fits or ratio >= 100:
            cause = "a change of unit, such as pence for pounds"
        else:
            new, old = (3, 2) if ratio < 2 else (int(ratio), 1)
            cause = f"a {new}:{old} split" if falls else f"a {old}:{new} reverse split"
        text = (
            f"the price goes from {close[at]:.6g} to {close[at + 1]:.6g} at {track.when(bar)}, like {cause}"
        )
        # Real falls of a third are too common to refuse, unless the volume shows that nothing happened.
        wild = sizes[max(at - len(_NEARBY), 0) : at].max(initial=0) > size / _ALONE
        fault = Fault.DOUBT if wild or (fold < 2 and busy is None) else Fault.JUMP
        sizes[at] *= fault is Fault.DOUBT
        yield Finding(fault, bar, bar, text, 1 / fold if falls else fold)


def _is_busy(track: Track, bar: int, shares: float = 1.0) -> bool | None:
    """Whether a bar's volume surged by more than a split into `shares` explains; None if it is unknown."""
    if "volume" not in track.fields:
        return None
    volume, before = track.fields["volume"][bar], track.fields["volume"][max(bar - len(_NEARBY), 0) : bar]
    before = before[before > 0]
    return bool(volume > 3 * shares * np.median(before)) if volume > 0 and len(before) else None
