"""How far apart a series' bars lie, and where that changes. Stamps are steps or datetime64[us]."""

from datetime import tzinfo
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from dualcast.data.stamps import instants, usual_gap

MICROSECONDS_A_DAY = 86_400_000_000
LONGEST_CLOSURE = 14.0
"""Days. No market's holidays last longer."""
_SPAN = 32 * MICROSECONDS_A_DAY
_BLOCK = 12
_AROUND = np.arange(1, 8)


def as_axis(stamps: np.ndarray, zone: tzinfo | None) -> pd.Index:
    """The inverse of `instants`."""
    if stamps.dtype.kind != "M":
        return pd.Index(stamps, copy=False)
    if zone is None:
        return pd.DatetimeIndex(stamps, copy=False)
    return pd.DatetimeIndex(stamps.view(np.int64), dtype=pd.DatetimeTZDtype("us", zone), copy=False)


def wall_clock(moments: np.ndarray, zone: tzinfo) -> np.ndarray:
    """Sorted moments in UTC, as a zone's clocks show them. Pandas looks up each one's offset."""
    ticks, zoned = moments.view(np.int64), pd.DatetimeTZDtype("us", zone)
    spans = range(ticks.item(0) // _SPAN, ticks.item(-1) // _SPAN + 1)
    if len(ticks) < 200 * len(spans):
        return instants(pd.DatetimeIndex(ticks, dtype=zoned).tz_localize(None))
    starts, offsets = _offsets(zoned, spans)
    edges: np.ndarray = np.asarray(ticks.searchsorted(starts))
    return (ticks + offsets[:-1].repeat(edges[1:] - edges[:-1])).view(moments.dtype)


@lru_cache(maxsize=64)
def _offsets(zoned: pd.DatetimeTZDtype, spans: range) -> np.ndarray:
    """[2, change]: when each offset begins, and its size; then the end. Clocks change on a quarter hour."""
    ticks = np.arange(spans.start * _SPAN, spans.stop * _SPAN + 1, MICROSECONDS_A_DAY // 96)
    offsets = instants(pd.DatetimeIndex(ticks, dtype=zoned).tz_localize(None)).view(np.int64) - ticks
    return np.stack([ticks, offsets])[:, np.r_[True, offsets[1:-1] != offsets[:-2], True]]


def bar_size(values: np.ndarray) -> Any:
    """`usual_gap`, at once where most neighbours are as close as any."""
    ticks = values.view(np.int64)
    gaps = ticks[1:] - ticks[:-1]
    at = gaps.argmin()
    return (
        values[at + 1] - values[at]
        if 2 * np.count_nonzero(gaps == gaps[at]) >= len(gaps)
        else usual_gap(values)
    )


def in_days(stamps: np.ndarray) -> np.ndarray:
    """Time since the first stamp. A numbered step counts as a day."""
    if stamps.dtype.kind != "M":
        return (stamps - stamps[0]).astype(np.float64)
    ticks = stamps.view(np.int64)
    return (ticks - ticks[0]) / MICROSECONDS_A_DAY


def is_even(stamps: np.ndarray) -> bool:
    """True for most series, and never for one with a hole or a change of size."""
    ticks = stamps.view(np.int64)
    gaps = ticks[1:] - ticks[:-1]
    day = MICROSECONDS_A_DAY if stamps.dtype.kind == "M" else 1
    wide = gaps > 1.13 * gaps.min()
    return gaps.max() <= LONGEST_CLOSURE * day and b"\1\1\1\1" not in wide.tobytes()


def hole_limit(bar: np.ndarray) -> np.ndarray:
    """The days without a price that make a hole among bars of this many days."""
    return np.where(bar < 0.8, LONGEST_CLOSURE, np.maximum(45, 8 * bar))


def holes(days: np.ndarray) -> np.ndarray:
    """The bars that follow a hole."""
    gaps = np.diff(days)
    at = np.flatnonzero(gaps > LONGEST_CLOSURE)
    if not len(at):
        return at
    sides = [gaps[np.clip(at[:, None] + side * _AROUND, 0, len(gaps) - 1)] for side in (-1, 1)]
    return at[gaps[at] > hole_limit(np.median(sides, axis=2).min(axis=0))] + 1


def size_changes(days: np.ndarray) -> list[int]:
    """The bars from which the spacing is another, as where daily rows were added to monthly ones.

    Only blocks of steady gaps have a size, so weekends, nights and thin trading change nothing.
    """
    gaps = days[1:] - days[:-1]
    if len(gaps) <= _BLOCK or b"\1\1\1\1" not in (gaps > 1.13 * gaps.min()).tobytes():
        return []
    blocks = np.sort(np.lib.stride_tricks.sliding_window_view(gaps, _BLOCK))
    sizes = blocks[:, _BLOCK // 2]
    alike = (np.abs(blocks / sizes[:, None] - 1) < 0.15).sum(axis=1)
    steady = np.flatnonzero((alike >= 8) & (blocks[:, 0] > 0.6 * sizes))
    if not len(steady):
        return []
    starts, sizes = steady.tolist(), sizes[steady]
    # The newest bars may be too few for a block.
    if gaps[-3:].max() <= sizes[-1] / 2:
        starts, sizes = [*starts, len(gaps) - 3], np.append(sizes, gaps[-3:].max())
    elif gaps[-4:].min() >= max(4 * sizes[-1], 0.85 * gaps[-4:].max()):
        starts, sizes = [*starts, len(gaps) - 4], np.append(sizes, gaps[-4:].min())
    changes = []
    for at in np.flatnonzero(np.abs(np.log(sizes[1:] / sizes[:-1])) > np.log(1.9)).tolist():
        old, new = sizes[at : at + 2]
        between = gaps[starts[at] : starts[at + 1] + _BLOCK]
        fine = np.flatnonzero(between <= 1.5 * min(old, new))
        first = fine[0] if new < old else fine[-1] + (between[fine[-1] :] >= 0.85 * new).argmax()
        changes.append(starts[at] + int(first))
    return changes
