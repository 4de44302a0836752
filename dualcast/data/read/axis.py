"""One time axis for a table of prices: dates, local times, moments in a zone, or numbered steps."""

from datetime import UTC, timezone, tzinfo
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from dualcast.data.read.aliases import key
from dualcast.data.read.cells import as_text, matches
from dualcast.data.read.dates import Stamps, parse_stamps
from dualcast.data.read.options import ReadOptions
from dualcast.data.stamps import DAY, instants, usual_gap
from dualcast.errors import InputError

_ZONES_WITH_SUMMER_TIME = (
    *("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles", "Europe/London"),
    *("Europe/Berlin", "Europe/Athens", "Australia/Sydney", "Pacific/Auckland"),
)


def time_axis(cells: pd.Series, options: ReadOptions) -> pd.Index:
    """Stamps that all fall on their own midnight are dates, whatever their zone."""
    if (steps := _steps(cells)) is not None:
        return pd.Index(steps)
    stamps = parse_stamps(cells, options.date_order)
    naive = np.isnat(stamps.offset)
    if stamps.at_midnight.all() or (naive.all() and options.timezone is None):
        return pd.DatetimeIndex(stamps.wall)
    utc = stamps.wall - stamps.offset
    if naive.any():
        if options.timezone is None:
            raise InputError("some times have a UTC offset and some have none; give theirs with --timezone")
        utc[naive] = _localised(stamps.wall[naive], options.timezone)
    axis = pd.DatetimeIndex(utc, tz=UTC).tz_convert(options.timezone or stamps.zone or _zone(stamps))
    return axis.tz_localize(None) if axis[:50].is_normalized and axis.is_normalized else axis


def _steps(cells: pd.Series) -> np.ndarray | None:
    """Whole numbers that are too small to be dates count the bars."""
    if cells.dtype.kind not in "iuf":
        if cells.dtype.kind == "M" or not matches(as_text(cells.head(1)), r"\d{1,7}").all():
            return None
        cells = pd.to_numeric(cells, errors="coerce")
    numbers = cells.to_numpy(dtype=np.float64)
    low, high = numbers.min(), numbers.max()
    day_count = low > 10_000 and high < 100_000 and key(str(cells.name)) not in ("t", "ds", "timestamp")
    months = low > 180_000 and high < 220_000 and (numbers % 100 <= 12).all()
    is_steps = high < 10**7 and not day_count and not months and (numbers % 1 == 0).all()
    return numbers.astype(np.int64) if is_steps else None


def _localised(wall: np.ndarray, zone: str) -> np.ndarray:
    index = pd.DatetimeIndex(wall)
    # Of an hour that the clocks repeat, the first pass is in summer time.
    local = index.tz_localize(zone, ambiguous=~index.duplicated(), nonexistent="NaT")
    if local.hasnans:
        raise InputError(f"{index[local.isna()][0]} never occurred in {zone}; check --timezone")
    return local.tz_convert(None).to_numpy()


def _zone(stamps: Stamps) -> tzinfo:
    """A zone that shows the stamps as the file does, so that an origin can be typed as it is seen there."""
    if (stamps.offset == stamps.offset[0]).all():
        return timezone(stamps.offset[0].item())
    utc = pd.DatetimeIndex(stamps.wall - stamps.offset, tz=UTC)
    for zone in _ZONES_WITH_SUMMER_TIME:
        if all((utc[:n].tz_convert(zone).tz_localize(None) == stamps.wall[:n]).all() for n in (9, len(utc))):
            return ZoneInfo(zone)
    return UTC


def is_weekly_on_sundays(axis: pd.Index) -> bool:
    return isinstance(axis, pd.DatetimeIndex) and len(axis) > 1 and bool((axis.day_of_week == 6).all())


def bar_ends(starts: pd.Index) -> pd.Index:
    """From the stamps of bars' starts to those of their ends. A day's bar keeps its date."""
    if not isinstance(starts, pd.DatetimeIndex) or starts.nunique() < 2:
        return starts
    gap = pd.Timedelta(usual_gap(np.unique(instants(starts))))
    if gap < DAY:
        return starts + gap
    if gap >= 28 * DAY:
        return starts + pd.offsets.MonthEnd(round(gap.days / 30.4))
    if is_weekly_on_sundays(starts):
        return starts + 5 * DAY
    return starts + (gap - DAY)
