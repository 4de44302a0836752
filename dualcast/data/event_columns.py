"""The scheduled events of some windows as flat columns, for native code."""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from dualcast.data.clock import EventIndex
from dualcast.data.panel import Windows

_NONE = np.empty(0, np.int64)


class EventColumns(NamedTuple):
    given: np.ndarray
    """Whether each window was given events, even if none concerns it."""
    offsets: np.ndarray
    """Where each window's rows of the columns below begin, and where the last's end."""
    dates: np.ndarray = _NONE
    """Midnights on the market's clock, in microseconds."""
    timings: np.ndarray = _NONE
    """Places in TIMINGS."""
    kinds: np.ndarray = _NONE
    """Numbers that tell a window's kinds apart."""
    earnings: np.ndarray = _NONE
    general: np.ndarray = _NONE
    """Whether it concerns every series."""

    @classmethod
    def of(cls, windows: Windows) -> Self:
        """A table that many windows share is read once."""
        if windows.events is None:
            return cls(np.zeros(len(windows), bool), np.zeros(len(windows) + 1, np.int64))
        tables: list[np.ndarray] = []
        places: dict[int, tuple[int, pd.DataFrame]] = {}
        lasts = [axis.stamps[-1] for axis in windows.axes]
        pieces, counts, shifts = [_NONE], [0] * len(windows), [0] * len(windows)
        for row, (source, axis) in enumerate(zip(windows.events, windows.axis_of.tolist(), strict=True)):
            if source is None:
                continue
            own = None
            frame: Any = source
            if isinstance(source, EventIndex):
                own = source.rows(windows.item_ids[row], lasts[axis])
                frame = source.of(windows.item_ids[row], lasts[axis]) if own is None else source.frame
            if id(frame) not in places:
                places[id(frame)] = sum(table.shape[1] for table in tables), frame
                tables.append(_columns(frame))
            pieces += (own := own or [np.arange(len(frame))])
            counts[row], shifts[row] = sum(map(len, own)), places[id(frame)][0]
        table = np.concatenate(tables, axis=1)
        # One sort puts every window's rows back in their table's order.
        bases = np.repeat(np.arange(len(windows)) * table.shape[1], counts)
        rows = np.sort(np.concatenate(pieces) + np.repeat(shifts, counts) + bases) - bases
        given = np.array([source is not None for source in windows.events])
        return cls(given, np.cumsum([0, *counts]), *table.take(rows, axis=1))

    def shared(self) -> Self:
        """Without each series' own."""
        kept = self.general > 0
        offsets = np.append(0, kept.cumsum())[self.offsets]
        return type(self)(self.given, offsets, *(column[kept] for column in self[2:]))


def _columns(events: pd.DataFrame) -> np.ndarray:
    """[column, row], from a frame as `read_events` gives it."""
    dates, timing, kind, ids = (events[name].array for name in ("timestamp", "timing", "kind", "item_id"))
    kinds, names = kind.factorize(use_na_sentinel=False)
    earnings = np.array(["earning" in str(name) for name in names], bool)[kinds]
    return np.array([dates.asi8, timing.codes, kinds, earnings, ids.isna()], np.int64)
