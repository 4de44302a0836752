"""Timestamps from the ways in which files spell them."""

import re
import warnings
from dataclasses import dataclass
from datetime import UTC, tzinfo

import numpy as np
import pandas as pd
import pyarrow as pa

from dualcast.data.read.cells import as_text, first_cell, matches
from dualcast.errors import InputError

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_STAMP = re.compile(
    r"'?(?:[a-z]{3,9},? )?(?:\d{4}[-/.年]\d\d?[-/.月]\d\d?|\d{4}-\d\d$|\d\d?[-/.]\d\d?[-/.]\d\d(?:\d\d)?\b"
    r"|(?:19|20)\d\d[01]\d[0-3]\d(?:$|[T ]\d)|[1-9]\d{8,18}(?:\.0+)?$"
    rf"|\d\d?\w*[-. ]*{_MONTH}[-., ]*\d\d|{_MONTH}[-. ]+\d)",
    re.IGNORECASE,
)
_DAY_AND_MONTH = r"^(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4}|\d\d)\b,?(.*)$"
_ZONE = r"^(.*?\d[:T]\d[\d:.]*(?: ?[AaPp][Mm])?) ?((?:UTC|GMT)? ?[+-]\d\d?(?::?\d\d)?|Z|[A-Z]{1,3}[CT])?$"
_HOURS = {
    "Z": 0,
    "UTC": 0,
    "GMT": 0,
    "EST": -5,
    "EDT": -4,
    "CDT": -5,
    "MST": -7,
    "MDT": -6,
    "PST": -8,
    "PDT": -7,
}
_HOURS |= {"CET": 1, "CEST": 2, "HKT": 8, "SGT": 8, "JST": 9, "KST": 9}
_EXCEL_EPOCH = np.datetime64("1899-12-30", "us")
_NO_OFFSET = np.timedelta64("NaT", "us")


@dataclass(frozen=True)
class Stamps:
    wall: np.ndarray
    """What the clock read, as datetime64[us]."""
    offset: np.ndarray
    """How far that clock was ahead of UTC; NaT where the file does not say."""
    zone: tzinfo | None = None
    """Where the file's format names one."""

    @property
    def at_midnight(self) -> np.ndarray:
        return self.wall == self.wall.astype("M8[D]")

    def take(self, rows: np.ndarray) -> "Stamps":
        return Stamps(self.wall[rows], self.offset[rows], self.zone)


def looks_like_stamp(cell: str) -> bool:
    return bool(_STAMP.match(cell.strip()))


def parse_stamps(cells: pd.Series, date_order: str | None = None) -> Stamps:
    """Every cell must be a date or a time. One that is not is an error, and never NaT."""
    if cells.dtype.kind == "M" or isinstance(cells.dtype, pd.PeriodDtype):
        return _from_index(
            pd.DatetimeIndex(cells if cells.dtype.kind == "M" else cells.dt.end_time.dt.floor("D"))
        )
    codes, distinct = pd.factorize(cells)
    values = pd.Series(distinct)
    stamps = (
        _from_numbers(values.to_numpy()) if values.dtype.kind in "iuf" else _from_text(values, date_order)
    )
    unread = ~((stamps.wall >= np.datetime64("1700")) & (stamps.wall < np.datetime64("2200")))
    if unread.any():
        raise InputError(f"{first_cell(cells, unread[codes])} is not a date; write it as YYYY-MM-DD")
    return stamps.take(codes)


def _from_index(index: pd.DatetimeIndex) -> Stamps:
    wall = index.tz_localize(None).to_numpy().astype("M8[us]")
    if index.tz is None:
        return _naive(wall)
    return Stamps(wall, wall - index.tz_convert(None).to_numpy().astype("M8[us]"), index.tz)


def _naive(wall: np.ndarray) -> Stamps:
    return Stamps(wall, np.broadcast_to(_NO_OFFSET, wall.shape))


def _from_numbers(numbers: np.ndarray) -> Stamps:
    """Digits of a date, a spreadsheet's day count, or Unix time in a unit that each value's size gives."""
    for layout, digits in (("%Y%m", 6), ("%Y%m%d", 8), ("%Y%m%d%H%M", 12), ("%Y%m%d%H%M%S", 14)):
        if 18 <= np.median(numbers) / 10 ** (digits - 2) < 22:
            text = pd.Series(numbers.astype(np.int64)).astype(str)
            parsed = pd.to_datetime(text.where(text.str.len() == digits), format=layout, errors="coerce")
            return _naive(parsed.to_numpy("M8[us]"))
    if numbers.min() > 10_000 and numbers.max() < 100_000:
        return _naive(_EXCEL_EPOCH + np.round(numbers * 86_400).astype("m8[s]"))
    size = np.abs(numbers)
    per_unit = np.select([size < 1e11, size < 1e14, size < 1e17], [1e6, 1e3, 1.0], 1e-3)
    wall = np.round(np.where(size < 1e19, numbers, 0) * per_unit).astype(np.int64).view("M8[us]")
    wall[(size < 1e8) | (size >= 1e19)] = np.datetime64("NaT")
    return Stamps(wall, np.zeros(len(wall), "m8[us]"), UTC)


def _from_text(values: pd.Series, date_order: str | None) -> Stamps:
    arrow = as_text(values)
    try:
        return _naive(arrow.cast(pa.timestamp("us")).to_numpy())
    except pa.ArrowInvalid:
        pass
    if matches(arrow, r"-?\d+(?:\.\d+)?").all():
        return _from_numbers(arrow.cast(pa.float64()).to_numpy())
    if matches(arrow, r"\d{4}-\d\d-\d\d[T ][\d:.]+[+-]\d\d:\d\d").all():
        text = arrow.to_pandas()
        return Stamps(_from_text(text.str[:-6], None).wall, _offsets(text.str[-6:]))
    text = arrow.to_pandas().str.replace("[\\s\u00a0\u202f]+", " ", regex=True).str.lstrip("'")
    parts = text.str.extract(_ZONE)
    offset = _offsets(parts[1])
    text = _year_first(parts[0].fillna(text), date_order)
    return Stamps(_wall_clock(text), offset)


def _offsets(zones: pd.Series) -> np.ndarray:
    codes, distinct = pd.factorize(zones.fillna(""))
    return np.array([_offset(zone) for zone in distinct], dtype="m8[us]")[codes]


def _offset(zone: str) -> np.timedelta64:
    if zone in _HOURS:
        return np.timedelta64(_HOURS[zone], "h")
    if signed := re.search(r"([+-])(\d\d?):?(\d\d)?$", zone):
        return np.timedelta64(int(f"{signed[1]}1") * (60 * int(signed[2]) + int(signed[3] or 0)), "m")
    return _NO_OFFSET  # none, or one like CST and IST that several zones share


def _year_first(text: pd.Series, date_order: str | None) -> pd.Series:
    """Rewrite dates like 01/02/2024, all in the one order that the column allows."""
    text = text.str.replace(r"^(\d{4})[/.年] ?(\d\d?)[/.月] ?(\d\d?)日?", r"\1-\2-\3", regex=True)
    parts = text.str.extract(_DAY_AND_MONTH).dropna()
    if parts.empty:
        return text
    short = (parts[2].str.len() == 2).all()
    orders = [date_order] if date_order else ["mdy", "dmy", "ymd"] if short else ["mdy", "dmy"]
    readings = {order: _dates(parts, order) for order in orders}
    valid = {order: dates for order, dates in readings.items() if dates.notna().all()}
    if "ymd" in valid and any(np.ptp(valid["ymd"].to_numpy()) > np.ptp(d.to_numpy()) for d in valid.values()):
        del valid["ymd"]  # it scatters one year's days over decades
    if not valid and all(dates.isna().any() for dates in readings.values()):
        valid = dict([max(readings.items(), key=lambda reading: reading[1].count())])
    dates, *others = valid.values()
    if rivals := [other for other in others if not other.equals(dates)]:
        example = text[dates.index[dates != rivals[0]][0]]
        raise InputError(f"dates like {example!r} read in two ways; choose --date-order {' or '.join(valid)}")
    return (dates.dt.strftime("%Y-%m-%d") + parts[3]).fillna("").reindex(text.index).fillna(text)


def _dates(parts: pd.DataFrame, order: str) -> pd.Series:
    day, month, year = (parts[order.index(field)].astype(int) for field in "dmy")
    year = year.where(year >= 100, year + np.where(year < 50, 2000, 1900))
    return pd.to_datetime(pd.DataFrame({"year": year, "month": month, "day": day}), errors="coerce")


def _wall_clock(text: pd.Series) -> np.ndarray:
    """NaT where a cell is no date. Only cells in which day and month cannot be swapped reach dateutil."""
    numeric = text.str.match(r"\d{4}-\d\d?(?:-\d|$)|\d{8}(?:$|[T ])")
    spelled = text.str.contains(_MONTH, case=False) & text.str.contains(r"\d{4}|\d\d?\D+\d\d(?:$| )")
    wall = pd.to_datetime(text.where(numeric), format="ISO8601", errors="coerce", utc=True).dt.as_unit("us")
    # dateutil would read 2024-13-01 as the 13th of January.
    rest = wall.isna() & (spelled | text.str.match(r"\d{4}-(?:0?[1-9]|1[0-2])-\d\d?[ T]"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        wall[rest] = pd.to_datetime(text[rest], format="mixed", errors="coerce", utc=True).dt.as_unit("us")
    return wall.dt.tz_localize(None).to_numpy("M8[us]")
