"""A table's time axis: which columns hold it, and whether it is dates, times, moments or numbered steps."""

import re
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from datetime import UTC, timezone, tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from dualcast.data.read.cells import (
    as_text,
    chosen,
    has_role,
    is_numeric,
    is_ticker,
    key,
    matches,
    named,
    roles,
    text_of,
)
from dualcast.data.read.dates import (
    counts_months,
    counts_time,
    looks_like_stamp,
    may_be_dates,
    require_dates,
    written_stamps,
)
from dualcast.data.read.options import FileReport, ReadOptions, listing
from dualcast.data.stamps import DAY, Stamps, in_zones, instants, localise, usual_gap, zones_named
from dualcast.errors import InputError

_CLOCK = r"\d\d?:\d\d(?::[\d.]+)?(?: ?[AaPp]\.?[Mm]\.?)?"
_CLOCK_ALONE = rf"{_CLOCK}(?: [A-Z]{{2,4}})?"
_STORED = "scrap|crawl|fetch|updat|modif|insert|ingest|download|retriev|collect"
_DATE_PARTS = ("year", "month", "day", "hour", "minute")
_ZONES_WITH_SUMMER_TIME = (
    *("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles", "Europe/London"),
    *("Europe/Berlin", "Europe/Athens", "Australia/Sydney", "Pacific/Auckland"),
)
_HEAD = 30
# What programs write for a date that they lack. News of such a date would be known at every origin.
_PLACEHOLDERS = np.array(["1899-12-30", "1899-12-31", "1900-01-01", "1969-12-31", "1970-01-01"], "M8[D]")


def time_columns(cells: pd.DataFrame, options: ReadOptions, report: FileReport) -> list[str]:
    """The column of stamps, then any that holds their times of day. Empty if the table has no times."""
    if options.time_column == "":
        return []
    if options.time_column is not None:
        found = chosen(cells, options.time_column)
    else:
        candidates = [name for name in cells if has_role(name, "time")]
        dated = [name for name in candidates if _holds_stamps(cells[name])]
        if not dated and (parts := _date_parts(cells)):
            return parts
        best = (
            named("time", dated)
            or [name for name in named("time", candidates) if _holds_unread_stamps(name, cells[name])]
            or _unnamed_stamps(cells, report)
            or named("time", candidates)
            or named("year", cells)
        )
        if not best:
            return []
        found = _among_rivals(cells, best, dated, options)
    for name in named("time_of_day", cells):
        if name == found or _has_times(cells[found]):
            continue
        # ORA and HOUR are tickers, whose prices may be whole or start late.
        packed = r"|\d{1,6}(?:\.0)?" if key(name) == "time" or not is_ticker(name) else ""
        filled = _head_text(cells[name]) or _head_text(cells[name].iloc[::-1])
        if 2 * sum(bool(re.fullmatch(rf"\d\d?[:h]\d\d.*{packed}", text)) for text in filled) > len(filled):
            return [found, name]
        if options.time_column is None and key(found) == "date" and _holds_stamps(cells[name]):
            return [name]
    return [found]


def _among_rivals(cells: pd.DataFrame, best: list[str], dated: list[str], options: ReadOptions) -> str:
    """A Unix time that agrees gives the zone. A `timestamp` that disagrees may be when a row was stored."""
    found = best[0]
    rivals = [name for name in best[1:] if not _agree(cells[name], cells[found], options)]
    for name in [] if rivals else [name for name in dated if name not in best]:
        with suppress(InputError):
            own, other = (
                written_stamps(cells[at].head(_HEAD).dropna(), options.date_order) for at in (found, name)
            )
            if len(own.wall) != len(other.wall):
                continue
            apart = np.abs(own.wall - other.wall)
            local = own.zone_names is None and np.isnat(own.offset).all() and not own.at_midnight.all()
            agrees = (apart < DAY).all() and (apart == apart[:1]).all()
            if local and agrees and other.zone is UTC and options.timezone is None:
                return name
            if key(found) in ("timestamp", "datetime", "createdat") and roles(name)["time"] == 1:
                rivals += [name] * bool((apart > 4 * DAY).mean() > 0.5)
    if rivals:
        raise InputError(f"{listing([found, *rivals])} could each be the time; choose one with --time-column")
    return found


def _agree(first: pd.Series, second: pd.Series, options: ReadOptions) -> bool:
    if first.equals(second):
        return True
    with suppress(InputError):
        own, other = (written_stamps(cells.dropna(), options.date_order).wall for cells in (first, second))
        return np.array_equal(own, other)
    return False


def _head_text(cells: pd.Series) -> list[str]:
    return [text for cell in cells.head(_HEAD).dropna().tolist() if (text := str(cell).strip())]


def _holds_stamps(cells: pd.Series) -> bool:
    if cells.dtype.kind == "M" or isinstance(cells.dtype, pd.PeriodDtype):
        return True
    sample = [text for text in _head_text(cells) if not re.fullmatch(_CLOCK_ALONE, text)]
    return 2 * sum(map(looks_like_stamp, sample)) > len(sample)


def _holds_unread_stamps(name: str, cells: pd.Series) -> bool:
    """A column called `date` is not passed over for another, merely because its dates are hard to read."""
    if roles(name)["time"] > 1:
        return False
    if is_numeric(cells):
        return may_be_dates(_numbers(cells))
    return any(re.search(r"\d", text) and not re.fullmatch(_CLOCK_ALONE, text) for text in _head_text(cells))


def _has_times(cells: pd.Series) -> bool:
    return any(re.search(r"(?<![\d:+-])(?!00?:00)\d\d?:\d\d|^\d{9}", text) for text in _head_text(cells))


def _numbers(cells: pd.Series) -> np.ndarray:
    return pd.to_numeric(as_text(cells.head(300)).to_pandas(), errors="coerce").to_numpy(
        np.float64, na_value=np.nan
    )


def _date_parts(cells: pd.DataFrame) -> list[str]:
    """The year, the month, and whichever finer parts follow."""
    parts: list[str] = []
    for role in _DATE_PARTS:
        if not (found := named(role, cells)):
            break
        parts.append(found[0])
    return parts if len(parts) > 1 else []


def _unnamed_stamps(cells: pd.DataFrame, report: FileReport) -> list[str]:
    """Under a name that says nothing, numbers are stamps only if they run like time."""
    found = [
        name
        for name in cells.columns[:40]
        if not has_role(name, "price", "volume", "id", "headline", "body")
        and not re.search(r"(?:\b|_)(?:id|ID)$|[a-z]Id$", name)
        and _holds_stamps(cells[name])
        and (
            not is_numeric(cells[name])
            or np.isnan(numbers := _numbers(cells[name])).all()
            or counts_time(numbers)
        )
    ]
    found = found or [name for name in cells.columns[:1] if _holds_months(cells[name])]
    found = [name for name in found if not re.search(_STORED, key(name))] or found
    if found and (found[0] != cells.columns[0] or re.search(_STORED, key(found[0]))):
        report.note(f"the times were taken from {found[0]!r}; --time-column chooses another column")
    return found


def _holds_months(cells: pd.Series) -> bool:
    return any(matches(as_text(cells.head(1)), r"\d{6}")) and counts_months(_numbers(cells))


def stamp_cells(cells: pd.DataFrame, columns: list[str], report: FileReport) -> pd.Series:
    """Each row's whole stamp, from the columns that hold its parts."""
    first = cells[columns[0]]
    if len(columns) == 1:
        alone = first.dtype.kind == "O" and any(
            re.fullmatch(_CLOCK_ALONE, text) for text in _head_text(first)
        )
        return _with_dates_above(text_of(first), report) if alone else first
    date, *rest = (text_of(cells[name]).str.removesuffix(".0") for name in columns)
    if has_role(columns[1], "month"):
        stamp = date
        for mark, part in zip("-- :", rest, strict=False):
            stamp = stamp + mark + part.str.zfill(2)
        return (stamp + ":00" * (len(rest) == 3)).where(date != "", "")
    time = rest[0]
    digits = time.str.fullmatch(r"\d+")
    if digits.any():
        longest = time[digits].str.len().max()
        packed = (time + "00" * int(longest <= 2)).str.zfill(4 if longest <= 4 else 6)
        time = time.mask(digits, packed.str.replace(r"^(\d\d)(\d\d)(\d*)$", r"\1:\2:\3", regex=True))
    if matches(as_text(date.head(_HEAD)), r"\d{5,7}").all():
        date = pd.Series(written_stamps(date).wall, date.index).dt.strftime("%Y-%m-%d").fillna(date)
    date = date.str.replace(r"[ T]00:00(:00(\.0+)?)?$", "", regex=True)
    return (date + " " + time.str.rstrip(":")).where(date != "", "")


def _with_dates_above(text: pd.Series, report: FileReport) -> pd.Series:
    """Finviz and its like write each date once."""
    alone = text.str.fullmatch(_CLOCK_ALONE)
    above = text.mask(alone | (text == "")).ffill().fillna("")
    report.note("a time with no date was given the date above it")
    return text.mask(alone, text + " " + above.str.replace(rf"T?{_CLOCK}", " ", n=1, regex=True))


def dated_rows(cells: pd.DataFrame, stamps: pd.Series, report: FileReport) -> np.ndarray:
    """False for empty rows, and those with no digit in their stamp: totals, notes, repeated headers."""
    dated = (
        stamps.notna().to_numpy() if stamps.dtype.kind in "Miuf" else matches(as_text(stamps), r"(?s).*\d.*")
    )
    if _holds_months(stamps):  # Kenneth French's files end with each year's total.
        dated = dated & ~matches(as_text(stamps), r"\d{4}")
    if not dated.all():
        rest = cells[~dated]
        filled = np.any([matches(as_text(rest[name]), "(?s).+") for name in rest], axis=0)
        report.drop("no date", rest.index, filled)
    return dated


def unread_stamps(stamps: Stamps, cells: pd.Series, most: float) -> np.ndarray:
    """The rows that go for want of a date. Over `most`, and the column is wrong or its dates are misread."""
    unread = np.isnat(stamps.wall)
    if unread.any():
        # 02/14/2024 among dates that put the day first shows that 02/03/2024 cannot be trusted either.
        swappable = cells[unread & matches(as_text(cells), r"\d\d?[-/.]\d\d?[-/.]\d\d.*")]
        swapped = (written_stamps(swappable, order).wall for order in ("dmy", "mdy"))
        if unread.sum() > most or any(not np.isnat(wall).all() for wall in swapped):
            require_dates(stamps, cells)
    return unread | np.isin(stamps.wall.astype("M8[D]"), _PLACEHOLDERS)


def table_stamps(
    cells: pd.DataFrame, times: list[str], written: pd.Series, options: ReadOptions, report: FileReport
) -> Stamps:
    """`written_stamps`, with the zone that a column of zones or the header gives to times that name none."""
    stamps = written_stamps(written, options.date_order)
    for note in stamps.notes:
        report.note(note)
    stamps = replace(stamps, notes=())
    stated = [zone for name in times if (zone := _zone_in(name))] if options.timezone is None else []
    column = named("zone", cells)
    if stamps.zone or not (column or stated) or (stamps.at_midnight | np.isnat(stamps.wall)).all():
        return stamps
    # A bare number is no zone: some programs write 0 for want of one.
    others = (
        text_of(cells[column[0]]).str.replace(r"^\d+$", "", regex=True).to_numpy() if column else stated[0]
    )
    own = np.full(len(cells), "") if stamps.zone_names is None else np.asarray(stamps.zone_names)
    return replace(stamps, zone_names=pd.Categorical(np.where(own == "", others, own)))


def _zone_in(name: str) -> str | None:
    """As in `Time (ET)`, `timestamp_utc` and `Gmt time`."""
    words = re.findall(r"[A-Z][a-z]+/[A-Za-z_]+|(?:UTC|GMT)[+-][\d:]+|[A-Za-z]+", name)
    found = [word for word in words[-1:] if len(words) > 1 or "(" in name]
    found += [word for word in words if word.upper() in ("UTC", "GMT")]
    return next((word for word in found if zones_named(word)), None)


def step_numbers(cells: pd.Series) -> np.ndarray | None:
    """Whole numbers that cannot be dates count the bars. NaN where a cell is no number."""
    if cells.dtype.kind not in "iuf":
        if cells.dtype.kind == "M" or not matches(as_text(cells.head(1)), r"\d{1,7}").all():
            return None
        cells = pd.to_numeric(text_of(cells), errors="coerce")
    steps = cells.to_numpy(dtype=np.float64, na_value=np.nan)
    numbers = steps[~np.isnan(steps)]
    if not len(numbers) or not (np.abs(numbers) < 10**7).all() or (numbers % 1).any():
        return None
    low, high = numbers.min(), numbers.max()
    months = low > 180_000 and high < 220_000 and (numbers % 100 <= 12).all()
    counter = key(str(cells.name)) in ("t", "ds", "timestamp", "step") or low <= 10_000
    return None if months or (not counter and (high < 100_000 or may_be_dates(numbers))) else steps


class Earlier(NamedTuple):
    """What is known of the bars that those being read continue. One or two bars cannot show it themselves."""

    zoned: bool
    gap: pd.Timedelta | None


EARLIER: ContextVar[Earlier | None] = ContextVar("earlier", default=None)


def _has_zone() -> bool:
    return bool((earlier := EARLIER.get()) and earlier.zoned)


def time_axis(stamps: Stamps, series: np.ndarray, options: ReadOptions, report: FileReport) -> pd.Index:
    """Stamps that all fall on their own midnight are dates, whatever their zone."""
    if stamps.at_midnight[-1] and stamps.at_midnight.all() and not _has_zone():
        return pd.DatetimeIndex(stamps.wall)
    stamps = in_zones(stamps, options.timezone, series)
    for note in stamps.notes:
        report.note(note)
    naive = np.isnat(stamps.offset)
    if naive.all() and options.timezone is None:
        return pd.DatetimeIndex(stamps.wall)
    utc = stamps.wall - stamps.offset
    if naive.any():
        if options.timezone is None:
            raise InputError("some times have a UTC offset and some have none; give theirs with --timezone")
        utc[naive] = localise(stamps.wall[naive], options.timezone, series[naive])
    axis = pd.DatetimeIndex(utc, tz=UTC).tz_convert(options.timezone or stamps.zone or _zone(stamps))
    return dates_if_midnights(axis, None if options.timezone else report)


def dates_if_midnights(axis: pd.DatetimeIndex, report: FileReport | None = None) -> pd.DatetimeIndex:
    """With a report, also where American feeds give a day as New York's midnight in UTC."""
    if axis.tz is None or _has_zone() or (last := axis[-1]).minute:
        return axis
    if last.hour == 0 and axis.is_normalized:
        return axis.tz_localize(None)
    if report and last.hour in (4, 5) and not last.utcoffset() and (len(axis) > 2 or EARLIER.get()):
        local = axis.tz_convert("America/New_York")
        if local.is_normalized:
            report.note("the stamps are New York's midnights, and were read as dates")
            return local.tz_localize(None)
    return axis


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
    weekly = earlier.gap == 7 * DAY if (earlier := EARLIER.get()) else len(axis) > 1
    return isinstance(axis, pd.DatetimeIndex) and weekly and bool((axis.day_of_week == 6).all())


def bar_ends(starts: pd.Index) -> pd.Index:
    """From the stamps of bars' starts to those of their ends. A session's bar keeps its date."""
    gap = earlier.gap if (earlier := EARLIER.get()) else None
    if not isinstance(starts, pd.DatetimeIndex) or (gap is None and starts.nunique() < 2):
        return starts
    gap = gap or pd.Timedelta(usual_gap(np.unique(instants(starts))))
    if gap < DAY:
        return starts + gap
    if gap >= 28 * DAY:
        return starts + pd.offsets.MonthEnd(round(gap.days / 30.4))
    if is_weekly_on_sundays(starts):
        return starts + 5 * DAY
    # A market that never closes has no session, and its candle runs for a whole day from the evening.
    from_evening = ((starts.hour >= 17) & (starts.minute == 0)).all()
    return starts + (gap if from_evening else gap - DAY)
