"""Scheduled events as one frame of item_id, timestamp, timing and kind; and lists of holidays.

`item_id` is missing on an event that concerns every series, and `timestamp` is its date on the market's
clock. No other column is kept: a vendor's file also holds the results, which are not known beforehand.
"""

import datetime
import os
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from dualcast.data.calendar.markets import Market, candidates, hinted_market, market_named
from dualcast.data.read.axis import dated_rows, time_columns
from dualcast.data.read.cells import as_text, chosen, first_cell, key, matches, parse_ids
from dualcast.data.read.columns import id_column
from dualcast.data.read.dates import parse_stamps
from dualcast.data.read.options import FileReport, Reading, ReadOptions, listing
from dualcast.data.read.sources import Document, Source, blamed_on, documents_in
from dualcast.data.read.tables import Table, in_pandas, load_table, read_tables, table_from_frame
from dualcast.data.stamps import localise_late
from dualcast.errors import InputError
from dualcast.forecaster import Holidays

COLUMNS = ["item_id", "timestamp", "timing", "kind"]
TIMINGS = ["before_open", "after_close", "during", "unknown"]
EARNINGS = "earnings"

_ANNOUNCED = re.compile(
    r"(earnings?|report(ed|ing)?|announce(ment)?|event|release|meeting|actual|ann)(call|release)?"
    r"(date|day|datetime)(time|utc|et)?|rdq|anndats(act)?|(公告|披露|实际披露)(日期|时间)|決算発表日"
)
_PERIOD = re.compile(r".*(fiscal|period|quarter|ending|enddate|updated|created|scraped|asof|报告期).*")
_TIMING = re.compile(
    r"timing|when|hour|session|timeofday|bmoamc|amcbmo|beforeaftermarket|anntims(act)?"
    r"|(earnings?|report|announce(ment)?|event|release)?(call)?(time|timing)(type|et|utc)?|startdatetimetype"
)
_KIND = re.compile(r"kind|(event)?type|event(name|kind)?|category")
_RESULT = re.compile(r".*(eps|surprise|earning).*")
_REPORT = re.compile(r"earning|result|guidance|trading (update|statement)|決算|業績|业绩|财报|실적|zahlen")
_MINOR = re.compile(
    r"divid|(?<![a-z])(ex.?(div|date)|div|[ae]gm|fed|cpi|ppi|gdp|nfp|ecb|minor|other)(?![a-z])|split|spin.?off"
    r"|buy.?back|coupon|distribution|record date|pay(ment)?.?date|meeting|(?<!earnings )conference(?! call)"
    r"|presentation|road.?show|(investor|analyst|capital markets?).?day|expir|rebalanc|holiday|fomc|macro"
    r"|payroll|inflation|versammlung|分红|除权|除息|股东大会|配当|分割|総会|배당"
)
"""Kinds that plainly are no report. A company's own event of any other kind has the size of earnings."""
_WORDS = {
    "before_open": r"bmo|bto|b|am|pre|premarket|preopen|before.*|morning|盘前",
    "after_close": r"amc|a|pm|post|post(market|close)|after.*|evening|盘后",
    "during": r"dmh|dmt|d|during.*|intraday|markethours|盘中",
    "unknown": r"|unknown|tns|tas|tb[ad]|na|nan|none|null|unspecified|notsupplied|unconfirmed",
}
_CLOCK = r"\d\d?(?::\d\d|\s*[AaPp]\.?[Mm])"
_TICKER = r"[A-Z0-9]*[A-Z][A-Z0-9.-]{0,8}|\d{4,6}(?:\.[A-Z]+)?"
_AMERICAN = re.compile(r"[A-Za-z]{1,5}([.-][A-Za-z])?|")


def read_events(source: Source, *, calendar: str | None = None, **options: Any) -> pd.DataFrame:
    """Read a file, several files or a folder, oldest event first. Options are the fields of `ReadOptions`.

    `calendar` is the market whose hours turn a clock time into a timing, where the ids do not show it.
    """
    reading = scan_events(source, calendar=calendar, **options)
    reading.log()
    return reading.frame


def scan_events(source: Source, *, calendar: str | None = None, **options: Any) -> Reading:
    """`read_events`, with the account of what was chosen and dropped."""
    settings = ReadOptions(**options)
    parts, reports, _ = read_tables(
        source, "events", settings, lambda table, report: _events(table, settings, calendar, report)
    )
    return _reading(parts, reports)


def as_events(data: Any, *, calendar: str | None = None, **options: Any) -> pd.DataFrame:
    """The frame that `read_events` gives, from paths, a frame or a dict of columns."""
    data = in_pandas(data)
    if not isinstance(data, pd.DataFrame):
        return read_events(data, calendar=calendar, **options)
    timing = data["timing"].dtype if data.columns.tolist() == COLUMNS else None
    if timing is not None and timing == pd.CategoricalDtype(TIMINGS) and data["timestamp"].dtype == "M8[us]":
        return data
    settings, report = ReadOptions(**options), FileReport("events")
    reading = _reading([_events(table_from_frame(data, "events"), settings, calendar, report)], [report])
    reading.log()
    return reading.frame


def as_holidays(data: Any) -> Holidays:
    """From a table of dates, which may name each one's market, or from the dates themselves."""
    options = ReadOptions()
    if isinstance(data, str | os.PathLike | Document):
        found: list[tuple[str, str]] = []
        for document in documents_in(data):
            with blamed_on(document.label):
                found += _holidays(load_table(document, options).cells)
        return tuple(sorted(set(found)))
    if isinstance(data := in_pandas(data), pd.DataFrame):
        return _holidays(table_from_frame(data, "holidays").cells)
    days = list(data) if isinstance(data, Iterable) else [data]
    if all(isinstance(day, tuple) for day in days):
        return tuple(days)
    return _holidays(pd.DataFrame({"date": [str(day) for day in days]}))


def _holidays(cells: pd.DataFrame) -> Holidays:
    name = _date_column(cells, ReadOptions(), FileReport("holidays"))
    cells = cells[dated_rows(cells, cells[name], FileReport("holidays"))]
    days = parse_stamps(cells[name]).wall.astype("M8[D]").astype(str).tolist()
    column = next((name for name in cells if key(name) in ("calendar", "market", "exchange", "mic")), None)
    markets = [""] * len(days) if column is None else as_text(cells[column]).to_pylist()
    return tuple(
        sorted({(code and market_named(code).name, day) for code, day in zip(markets, days, strict=True)})
    )


def _reading(parts: list[pd.DataFrame], reports: list[FileReport]) -> Reading:
    events = pd.concat(parts, ignore_index=True)
    frame = each_once(events)
    return Reading(frame, reports, len(events) - len(frame))


def each_once(events: pd.DataFrame) -> pd.DataFrame:
    """Oldest first. Of two rows for one event, the one that gives a timing is kept."""
    events = events.sort_values(["timestamp", "item_id", "kind", "timing"])
    vague = events.duplicated(["item_id", "timestamp", "kind"]) & (events["timing"] == "unknown")
    return events[~vague].drop_duplicates(ignore_index=True)


def by_size(events: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """The events with `EARNINGS` for each kind that has their size, and notes on how the kinds were taken."""
    codes, kinds = events["kind"].array.factorize(use_na_sentinel=False)
    if (names := [str(kind).lower() for kind in kinds]) in ([], [EARNINGS]) and kinds.tolist() == names:
        return events, []
    says_so = np.array(["earning" in name for name in names])
    may_be = np.array([bool(_REPORT.search(name) or not _MINOR.search(name)) for name in names])
    large = says_so[codes] | (may_be[codes] & events["item_id"].notna().to_numpy())
    renamed = large & (np.array(kinds, str) != EARNINGS)[codes]
    notes = [
        f"events taken as {size}: {listing((names[code] for code in np.unique(codes[rows])), 8)}"
        for size, rows in (("earnings", renamed), ("minor ones", ~large))
        if rows.any()
    ]
    return each_once(
        events.assign(kind=events["kind"].mask(large, EARNINGS))
    ) if renamed.any() else events, notes


def _named(pattern: re.Pattern[str], cells: pd.DataFrame) -> list[str]:
    return [name for name in cells if pattern.fullmatch(key(name))]


def _date_column(cells: pd.DataFrame, options: ReadOptions, report: FileReport) -> str:
    """The day of the announcement, and never the end of the quarter that it reports."""
    if options.time_column is not None:
        return chosen(cells, options.time_column)
    if cells.shape[1] == 1:
        return str(cells.columns[0])
    others = cells.drop(columns=_named(_PERIOD, cells))
    if found := _named(_ANNOUNCED, others) or (
        time_columns(others, options, report) if others.shape[1] else []
    ):
        return found[0]
    raise InputError(f"found no column of dates among {listing(cells)}; name it with --time-column")


def _events(table: Table, options: ReadOptions, calendar: str | None, report: FileReport) -> pd.DataFrame:
    cells = table.cells
    if cells.empty:
        cells, options = pd.DataFrame({"timestamp": pd.DatetimeIndex([])}), ReadOptions()
    date = _date_column(cells, options, report)
    cells = cells[dated_rows(cells, cells[date], report)]
    timings = [name for name in _named(_TIMING, cells) if name != date][:1] or _unnamed_timing(cells)
    kinds = _named(_KIND, cells)[:1]
    id_name = id_column(cells.drop(columns=timings + kinds), options)
    report.columns = {"time": [date], "id": [id_name] if id_name else [], "timing": timings, "kind": kinds}

    is_earnings = timings or _named(_RESULT, cells) or "earn" in key(table.name)
    if id_name is not None:
        codes, names = parse_ids(cells[id_name])
        ids = np.array(names, object)[codes]
    else:
        others = cells.drop(columns=[date, *timings, *kinds])
        ids = np.full(len(cells), _only_id(table, others, options, report), object)
    said = _text(cells, timings)
    clocked = said.str.match(_CLOCK).to_numpy(bool)
    timing = _from_words(said.mask(clocked, ""))
    stamps = parse_stamps(cells[date], options.date_order)
    wall, offset = stamps.wall.copy(), stamps.offset.copy()
    if clocked.any():
        days = wall[clocked].astype("M8[D]").astype(str)
        timed = parse_stamps(pd.Series(days, cells.index[clocked]) + " " + said[clocked])
        wall[clocked], offset[clocked] = timed.wall, timed.offset
    if (timings and key(timings[0]).endswith("utc")) or key(date).endswith("utc"):
        offset[np.isnat(offset)] = np.timedelta64(0, "us")
    has_time = (wall != wall.astype("M8[D]")) & (clocked | (timing == "unknown"))
    utc = wall - offset
    if options.timezone is not None:
        utc = np.where(np.isnat(utc), localise_late(wall, options.timezone), utc)
    markets = {name: _market(name, calendar, stamps.zone) for name in set(ids[has_time])}
    for market in set(markets.values()):
        rows = has_time & np.isin(ids, [name for name, own in markets.items() if own == market])
        if market is None:
            report.notes.append("some events' market is unknown, so their timing is too; see --calendar")
        else:
            wall[rows], timing[rows] = _by_the_clock(wall[rows], utc[rows], market)
    if calendar is None and any(own and not hinted_market(name) for name, own in markets.items()):
        assumed = next(own for name, own in markets.items() if own and not hinted_market(name))
        report.notes.append(f"the events' times were set against the hours of {assumed.name}; see --calendar")

    kind = _text(cells, kinds).str.lower()
    title = f"{table.name} {date}".lower().replace("_", " ")
    if minor := not _REPORT.search(title) and _MINOR.search(title):
        word = next((word for word in title.split() if _MINOR.search(word)), minor[0])
        kind, is_earnings = kind.mask((kind == "") & (ids != ""), word), False
    kind = kind.mask(kind == "", np.where((ids != "") | bool(is_earnings), EARNINGS, "event"))
    columns = {
        "item_id": pd.array(np.where(ids == "", None, ids), "string"),
        "timestamp": wall.astype("M8[D]").astype("M8[us]"),
        "timing": pd.Categorical(timing, TIMINGS),
        "kind": pd.array(kind, "string"),
    }
    return pd.DataFrame(columns)


def _unnamed_timing(cells: pd.DataFrame) -> list[str]:
    telling = r"(?i)bmo|amc|(?:before|after)[ _-](?:market|open|close).*"
    return [name for name in cells if len(cells) and matches(as_text(cells[name]), telling).mean() > 0.5][:1]


def _text(cells: pd.DataFrame, names: list[str]) -> pd.Series:
    text = as_text(cells[names[0]]).to_pylist() if names else ""
    return pd.Series(text, cells.index, "string", names[0] if names else None)


def _only_id(table: Table, others: pd.DataFrame, options: ReadOptions, report: FileReport) -> str:
    """Events with no ids concern every series. But earnings are one company's, which the file must name."""
    if options.id_column == "" or not len(others):
        return ""
    for name in others:
        if matches(as_text(others[name]), _TICKER).all():
            raise InputError(f"{name!r} may hold ids; name it with --id-column, or pass --id-column ''")
    if not (_named(_RESULT, table.cells) or "earn" in key(table.name)):
        report.notes.append("the events have no ids, so each concerns every series; see --id-column")
        return ""
    words = [
        word for word in re.split(r"[_ ]", table.name) if not re.match(r"(?i)earn|date|event|hist", word)
    ]
    if len(words) != 1:
        raise InputError(
            "it holds earnings but no ids; add a column of them, name the file for its series, "
            "or pass --id-column '' if they concern every series"
        )
    report.notes.append(f"the events have no ids, so they are taken as those of {words[0]}")
    return words[0]


def _from_words(said: pd.Series) -> np.ndarray:
    codes, words = pd.factorize(said)
    spelled = [key(word).removeprefix("time") for word in words]
    found = [next((t for t, like in _WORDS.items() if re.fullmatch(like, word)), "") for word in spelled]
    timing = np.array(found, object)[codes]
    if (timing == "").any():
        raise InputError(f"{first_cell(said, timing == '')} is no timing; write bmo, amc, during or a time")
    return timing


def _market(item_id: str, calendar: str | None, zone: datetime.tzinfo | None) -> Market | None:
    if calendar is not None:
        return market_named(calendar)
    market, pointed_to = next(candidates(hinted_market(item_id), zone), (None, False))
    return market if pointed_to or _AMERICAN.fullmatch(item_id) else None


def _by_the_clock(wall: np.ndarray, utc: np.ndarray, market: Market) -> tuple[np.ndarray, np.ndarray]:
    """Times on the market's clock, and their timings. A time with no zone is already on that clock."""
    local = pd.DatetimeIndex(utc, tz="UTC").tz_convert(market.zone).tz_localize(None).to_numpy("M8[us]")
    wall = np.where(np.isnat(utc), wall, local)
    days = wall.astype("M8[D]")
    opens, *_, closes = market.hours(market.latest_sessions(days)).T
    return wall, np.select([wall - days < opens, wall - days >= closes], TIMINGS[:2], "during")
