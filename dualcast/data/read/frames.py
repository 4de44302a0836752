"""The frame of prices: item_id, timestamp and close, sorted, with one row for each bar."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dualcast.data.read.options import MAX_ROWS, MAX_SERIES
from dualcast.data.stamps import instants, stamp_text
from dualcast.errors import InputError

COLUMNS = ["item_id", "timestamp", "close"]
FIELDS = ["open", "high", "low", "volume"]
"""They follow COLUMNS, each only if the source has it. NaN is unknown."""


@dataclass(frozen=True)
class Bars:
    """One table's prices, in the order of its rows."""

    ids: list[str]
    codes: np.ndarray
    """Each row's position in `ids`."""
    stamps: pd.Index
    close: np.ndarray
    fields: dict[str, np.ndarray] = field(default_factory=dict)


def with_one_spelling(bars: Bars) -> Bars:
    """`aapl` among rows of `AAPL` is the same series, unless both have a price at one time."""
    alike = defaultdict(list)
    for code, item_id in enumerate(bars.ids):
        alike[unicodedata.normalize("NFKC", item_id).casefold().rstrip(".")].append(code)
    ids = list(bars.ids)
    groups = [group for group in alike.values() if len(group) > 1]
    rows = pd.Series(bars.codes).groupby(bars.codes).indices if groups else {}
    for group in groups:
        own = {code: bars.stamps[rows.get(code, [])].unique() for code in group}
        if _joined(list(own.values())).is_unique:
            commonest = max((len(stamps), bars.ids[code]) for code, stamps in own.items())[1]
            for code in group:
                ids[code] = commonest
    return replace(bars, ids=ids)


def runs(frame: pd.DataFrame) -> tuple[list[str], np.ndarray]:
    """The id of each run of rows, and the bounds of those runs."""
    ids = pa.chunked_array(pa.array(frame["item_id"], type=pa.large_string()))
    starts = np.r_[0, np.flatnonzero(pc.not_equal(ids[1:], ids[:-1]).to_numpy()) + 1]
    return ids.take(starts).to_pylist(), np.r_[starts, len(ids)]


def is_clean(frame: pd.DataFrame) -> bool:
    """Whether a frame is already what `assemble` gives."""
    if frame.empty or frame.columns.tolist() != COLUMNS + [name for name in FIELDS if name in frame]:
        return False
    close, stamps = frame["close"], frame["timestamp"].array
    if close.dtype != np.float64 or not isinstance(stamps, pd.arrays.DatetimeArray):
        return False
    if stamps.unit != "us" or (stamps.tz and stamps[:20].is_normalized):
        return False
    try:
        ids, bounds = runs(frame)
    except pa.ArrowException:
        return False
    rising = np.diff(stamps.asi8) > 0
    rising[bounds[1:-1] - 1] = True
    if not (all(ids) and len(ids) <= MAX_SERIES and ids == sorted(set(ids)) and rising.all()):
        return False
    return not (np.isnan(close.to_numpy()).any() or stamps.isna().any() or frame["item_id"].hasnans)


def assemble(parts: Sequence[Bars], duplicates: str | None) -> tuple[pd.DataFrame, int]:
    """The frame, and the number of repeated rows left out of it."""
    ids = sorted({item_id for part in parts for item_id in part.ids})
    if len(ids) > MAX_SERIES:
        raise InputError(f"there are {len(ids):,} series; the limit is {MAX_SERIES:,}")
    if sum(len(part.close) for part in parts) > MAX_ROWS:
        raise InputError(f"there are more prices than the limit of {MAX_ROWS:,}")
    rank = {item_id: position for position, item_id in enumerate(ids)}
    codes = np.concatenate([np.array([rank[i] for i in part.ids], np.int32)[part.codes] for part in parts])
    close = np.concatenate([part.close for part in parts])
    stamps = _joined([part.stamps for part in parts])
    fields = {
        name: np.concatenate([part.fields.get(name, np.full(len(part.close), np.nan)) for part in parts])
        for name in FIELDS
        if any(name in part.fields for part in parts)
    }

    if not _in_order(codes, instants(stamps)).all():
        order = np.lexsort((instants(stamps), codes))
        codes, stamps, close = codes[order], stamps[order], close[order]
        fields = {name: values[order] for name, values in fields.items()}
    repeats = ~_in_order(codes, instants(stamps))
    if repeats.any():
        conflicts = np.flatnonzero(repeats & (close[1:] != close[:-1]))
        if len(conflicts) and duplicates is None:
            at = conflicts[0]
            raise InputError(
                f"{ids[codes[at]]!r} has two prices at {stamp_text(stamps[[at]])[0]}, {close[at]:.10g} and "
                f"{close[at + 1]:.10g}; keep one with --duplicates first or last, "
                "or tell series apart with --id-column"
            )
        keep = np.r_[~repeats, True] if duplicates == "last" else np.r_[True, ~repeats]
        codes, stamps, close = codes[keep], stamps[keep], close[keep]
        fields = {name: values[keep] for name, values in fields.items()}
    columns = {"item_id": pd.Index(ids).array.take(codes), "timestamp": stamps, "close": close}
    return pd.DataFrame(columns | fields, copy=False), int(repeats.sum())


def _in_order(codes: np.ndarray, values: np.ndarray) -> np.ndarray:
    return (codes[1:] > codes[:-1]) | ((codes[1:] == codes[:-1]) & (values[1:] > values[:-1]))


def _joined(axes: list[pd.Index]) -> pd.Index:
    if len({str(axis.dtype) for axis in axes}) > 1:
        if not all(getattr(axis, "tz", None) for axis in axes):
            raise InputError(
                "the files mix times in a zone, plain dates or times, and numbered steps; "
                "read each kind on its own, or give local times a zone with --timezone"
            )
        axes = [axis.tz_convert("UTC") for axis in axes]
    return axes[0].append(axes[1:]) if axes[1:] else axes[0]
