"""Patches of log returns from prices: arrays, frames, and more files than fit in memory."""

import logging
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from dualcast.data import as_prices, files_in, scan_prices
from dualcast.data.checks import Fault, check_jumps, findings, stretches
from dualcast.data.panel import tracks_of
from dualcast.data.read.cells import loose_id
from dualcast.data.read.options import Reading
from dualcast.data.read.sources import PathLike, documents_in
from dualcast.display import terminal_text
from dualcast.errors import InputError
from dualcast.grammar import MIN_PRICES, PATCH

log = logging.getLogger("dualcast")


class Patches(NamedTuple):
    """Those of one series, or of a stretch of it between two faults, oldest first."""

    item_id: str
    ends: pd.Index
    """The stamp of each patch's last bar."""
    returns: np.ndarray
    """[patch, PATCH], read-only."""


def to_patches(close: Any, most: int | None = None) -> np.ndarray:
    """Log returns as [patch, PATCH] float64, counted back from the last price (equation 1).

    The oldest returns are dropped, so the newest is always used. `close` is one series' prices, or a frame
    or file of any number, whose patches follow one another. `most` keeps the newest of each series.
    """
    if not isinstance(close, np.ndarray | list | tuple | range) and not hasattr(close, "detach"):
        series: dict[str, list[np.ndarray]] = {}
        for own in patches_of([as_prices(close)]):
            series.setdefault(own.item_id, []).append(own.returns)
        return np.concatenate([np.concatenate(own)[-(most or 0) :] for own in series.values()])
    close = np.asarray(close, dtype=np.float64)
    if close.ndim != 1 or len(close) < MIN_PRICES:
        raise InputError(f"a patch needs a series of {MIN_PRICES} prices; got shape {close.shape}")
    count = (len(close) - 1) // PATCH
    used = close[-(min(count, most or count) * PATCH + 1) :]
    if not (np.isfinite(used).all() and (used > 0).all()):
        raise InputError("prices must be positive and finite; log returns need only .reshape(-1, 16)")
    return np.log(used[1:] / used[:-1]).reshape(-1, PATCH)


def patches_of(
    frames: Iterable[pd.DataFrame],
    stride: int = PATCH,
    *,
    start: date | None = None,
    end: date | None = None,
    jumps: str | None = None,
) -> Iterator[Patches]:
    """A patch every `stride` bars, counted back from the last, of the readers' frames from `start` to `end`.

    Series are mended as for training, so no patch holds a bad tick or spans a split or a hole.
    """
    check_jumps(jumps)
    if stride < 1:
        raise InputError(f"the stride must be 1 or more, not {stride}")
    faults, first, total = 0, "", 0
    for whole in frames:
        frame = _between(whole, start, end)
        for track in tracks_of(frame) if len(frame) else ():
            found, name = findings(track), terminal_text(track.item_id)
            if bad := next((finding for finding in found if finding.fault is Fault.PRICE), None):
                raise InputError(
                    f"{name}: {bad.text}, and log returns need positive prices; are these returns?"
                )
            if found:
                faults, first = faults + len(found), first or f"{name}: {found[0].text}"
            for piece in stretches(track, found, jumps):
                if (spare := len(piece.close) - MIN_PRICES) >= 0:
                    returns = sliding_window_view(np.log(piece.close[1:] / piece.close[:-1]), PATCH)
                    ends = piece.axis(slice(PATCH + spare % stride, None, stride))
                    total += len(ends)
                    yield Patches(track.item_id, ends, returns[spare % stride :: stride])
    if not total:
        dates = " within those dates" if start or end else ""
        raise InputError(f"a patch needs {MIN_PRICES} prices in a row, and no series has them{dates}")
    if faults:
        log.info(
            "mended or stepped around %d faults, which `dualcast inspect` lists. The first: %s", faults, first
        )


def _between(frame: pd.DataFrame, start: date | None, end: date | None) -> pd.DataFrame:
    if start is None and end is None:
        return frame
    if frame["timestamp"].dtype.kind != "M":
        raise InputError("the prices have no dates, so they cannot be cut at a start or an end")
    days = frame["timestamp"].dt.tz_localize(None).dt.normalize()
    return frame[days.between(pd.Timestamp(start or date.min), pd.Timestamp(end or date.max))]


def stream_prices(sources: PathLike | Sequence[PathLike], **options: Any) -> Iterator[pd.DataFrame]:
    """What `read_prices` gives, a file at a time. Files that share a series are read together."""
    from scipy.cluster.hierarchy import DisjointSet

    sources = [sources] if isinstance(sources, str | os.PathLike) else sources
    files = list(dict.fromkeys(files_in(sources)))
    named = {Path(own).expanduser() for own in sources}

    def scan(group: list[Path]) -> Reading:
        # A folder may hold news too, which the readers pass over only in a listed file.
        documents = [
            replace(document, listed=document.listed or file not in named)
            for file in group
            for document in documents_in(file)
        ]
        return scan_prices(documents, **options)

    linked, holders, unread = DisjointSet(), dict[Hashable, int](), []
    for at, file in enumerate(files if len(files) > 1 else ()):
        try:
            series = _series_in(scan([file]).frame)
        except InputError:
            unread.append(file)
        else:
            linked.add(at)
            for key in series:
                linked.merge(holders.setdefault(key, at), at)
    groups = [[files[at] for at in own] for own in sorted(map(sorted, linked.subsets()))]
    # Beside prices, the readers either pass over an unread file or say what is wrong with it.
    for group in [groups[0] + unread, *groups[1:]] if groups else [files]:
        yield scan(group).log()


def _series_in(frame: pd.DataFrame) -> set[Hashable]:
    """One id's daily and intraday bars are two series."""
    stamps = frame["timestamp"]
    intraday = stamps.dtype.kind == "M" and bool((stamps != stamps.dt.normalize()).any())
    return {(loose_id(item_id), intraday) for item_id in frame["item_id"].unique()}
