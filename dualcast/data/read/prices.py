"""Prices, from files and from objects in memory, as one frame of item_id, timestamp and close."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dualcast.data.read.aliases import has_role, key, named
from dualcast.data.read.axis import bar_ends, is_weekly_on_sundays, time_axis
from dualcast.data.read.cells import as_text, clean_id, is_numeric, matches, parse_ids, parse_numbers
from dualcast.data.read.columns import (
    dated_rows,
    id_column,
    prefixed_prices,
    price_columns,
    stamp_cells,
    time_columns,
)
from dualcast.data.read.frames import FIELDS, Bars, assemble, is_clean, with_one_spelling
from dualcast.data.read.options import FileReport, Reading, ReadOptions, listing
from dualcast.data.read.sources import Source, blamed_on, documents_in
from dualcast.data.read.tables import Table, holds_news, load_table, table_from_frame
from dualcast.errors import InputError

_UNNAMED = "series"


def read_prices(source: Source, **options: Any) -> pd.DataFrame:
    """Read a file, several files or a folder. Options are the fields of `ReadOptions`.

    Rows are sorted by item_id, then oldest first. Daily and slower bars have plain dates.
    """
    return _logged(scan_prices(source, **options))


def scan_prices(source: Source, **options: Any) -> Reading:
    """`read_prices`, with the account of what was chosen and dropped."""
    settings = ReadOptions(**options)
    parts, reports, news_files = [], [], []
    for document in documents_in(source):
        with blamed_on(document.label):
            table = load_table(document, settings)
            if document.listed and holds_news(table):
                news_files.append(document.label)
            else:
                reports.append(FileReport(document.label))
                parts.append(_bars(table, settings, reports[-1]))
    if not parts:
        raise InputError(f"{source}: found news, but no prices")
    return replace(_reading(parts, reports, settings), news_files=news_files)


def as_prices(data: Any, **options: Any) -> pd.DataFrame:
    """The frame that `read_prices` gives, from paths, a Series, a long or wide DataFrame, or numbers.

    An array or a list is one series, or one for each row. Without dates, the bars are numbered from 0.
    """
    if isinstance(data, pd.DataFrame) and not options and is_clean(data):
        return data
    if _is_path(data) or (isinstance(data, list | tuple) and data and all(map(_is_path, data))):
        return read_prices(data, **options)
    settings, report = ReadOptions(**options), FileReport("data")
    if isinstance(data, pd.Series) and _is_plain(data) and not options:
        parts = [_series_bars(data)]
    elif isinstance(data, pd.Series | pd.DataFrame):
        frame = data.to_frame(data.name or "close") if isinstance(data, pd.Series) else data
        parts = [_bars(table_from_frame(frame, _UNNAMED, settings), settings, report)]
    else:
        parts = _array_bars(data)
    return _logged(_reading(parts, [report], settings))


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _logged(reading: Reading) -> pd.DataFrame:
    reading.log()
    reading.warn_of_empty_series()
    return reading.frame


def _reading(parts: list[Bars], reports: list[FileReport], options: ReadOptions) -> Reading:
    filled = [part for part in parts if len(part.close)]
    if not filled:
        raise InputError(f"{reports[0].label}: found no row with both a date and a price")
    frame, repeats = assemble(filled, options.duplicates)
    priced = {part.ids[code] for part in filled for code in np.flatnonzero(np.bincount(part.codes))}
    empty = sorted({item_id for part in parts for item_id in part.ids} - priced - {""})
    return Reading(frame, reports, repeats, empty)


def _is_plain(series: pd.Series) -> bool:
    """Whether a Series needs none of the work that a table does."""
    index = series.index
    indexed = isinstance(index, pd.DatetimeIndex | pd.RangeIndex) and not index.hasnans
    return indexed and series.dtype.kind in "iuf" and len(series) > 0 and not series.hasnans


def _series_bars(series: pd.Series) -> Bars:
    name, stamps = clean_id(series.name), series.index
    if isinstance(stamps, pd.DatetimeIndex):
        stamps = time_axis(pd.Series(stamps), ReadOptions()) if stamps.tz else stamps.as_unit("us")
    ids = [name if name and not has_role(name, "price") else _UNNAMED]
    return Bars(ids, np.zeros(len(series), np.intp), stamps, series.to_numpy(dtype=np.float64))


def _array_bars(data: Any) -> list[Bars]:
    try:
        several = np.ndim(data[0]) > 0
        rows = [np.asarray(row, dtype=np.float64) for row in (data if several else [data])]
    except (TypeError, ValueError, LookupError):
        rows = []
    if not rows or any(row.ndim != 1 for row in rows):
        raise InputError(
            "prices must be paths, a Series, a DataFrame, or numbers shaped [step] or [series, step]"
        )
    if all(len(row) == 1 for row in rows):
        several, rows = False, [np.concatenate(rows)]
    digits = len(str(len(rows) - 1))  # so that the ids sort as the rows do
    parts = []
    for number, row in enumerate(rows):
        steps = np.flatnonzero(~np.isnan(row))
        ids = [f"{number:0{digits}}" if several else _UNNAMED]
        parts.append(Bars(ids, np.zeros(len(steps), np.intp), pd.Index(steps), row[steps]))
    return parts


def _bars(table: Table, options: ReadOptions, report: FileReport) -> Bars:
    cells = table.cells
    if cells.empty:
        return Bars([table.name], np.zeros(0, np.intp), pd.Index([]), np.zeros(0))
    times = time_columns(cells, options)
    id_name = None if table.per_ticker or options.wide else id_column(cells, options)
    id_names = [] if id_name is None else [id_name]
    prices = price_columns(table, times + id_names, bool(id_names), options)
    report.columns = {"time": times, "id": id_names, "price": prices}

    if times:
        stamps = stamp_cells(cells, times)
        dated = dated_rows(cells, stamps, report)
        if not dated.all():
            cells, stamps = cells[dated], stamps[dated]
    elif others := [name for name in cells if name not in id_names and not is_numeric(cells[name])]:
        raise InputError(
            f"found no dates; if one of {listing(others)} holds them, name it with --time-column"
        )
    else:
        stamps = pd.Series(np.arange(len(cells)), index=cells.index)
        report.notes.append("found no dates, so rows count as steps, oldest first; see --time-column")

    close = _closes(cells, prices, table.delimiter, options, report)
    if id_name is None:
        ids = [_series_name(table, name, len(prices) > 1) for name in prices]
        codes, rows = np.nonzero(~np.isnan(close))
        values = close[codes, rows]
    else:
        rows = np.flatnonzero(~np.isnan(close[0]))
        codes, ids = parse_ids(cells[id_name])
        codes, values = codes[rows], close[0, rows]
        if ids == [""]:
            ids = [table.name]
        if (blank := np.array([not item_id for item_id in ids], dtype=bool)[codes]).any():
            raise InputError(f"row {cells.index[rows[blank.argmax()]]} has a price but no {id_name!r}")
    if not len(rows):
        return Bars(ids, codes, pd.Index([]), values)

    # A row with no price may be a footnote, so its stamp is not read.
    priced = ~np.isnan(close).all(axis=0)
    axis = (
        time_axis(stamps if priced.all() else stamps[priced], options) if times else pd.Index(stamps[priced])
    )
    axis = _at_bar_ends(axis, cells, options, report)
    fields = _fields(cells, close[0], table, options) if len(prices) == 1 else {}
    fields = {name: column[rows] for name, column in fields.items()}
    return with_one_spelling(Bars(ids, codes, axis[(np.cumsum(priced) - 1)[rows]], values, fields))


def _fields(
    cells: pd.DataFrame, close: np.ndarray, table: Table, options: ReadOptions
) -> dict[str, np.ndarray]:
    """The rest of each bar, on the close's adjustment."""
    found = {}
    for name in cells:
        if key(name) in (*FIELDS, "close"):
            with suppress(InputError):
                found[key(name)] = parse_numbers(cells[name], options.decimal, table.delimiter)
    with np.errstate(all="ignore"):
        factor = close / found.pop("close", close)
    return {name: values if name == "volume" else values * factor for name, values in found.items()}


def _closes(
    cells: pd.DataFrame, names: list[str], delimiter: str | None, options: ReadOptions, report: FileReport
) -> np.ndarray:
    """[column, row], with NaN where there is no price."""
    columns = [cells[name] for name in names]
    if all(column.dtype.kind in "iuf" for column in columns):
        close = np.stack([parse_numbers(column) for column in columns])
    else:
        # One pass, so that every column has the same decimal mark.
        text = pd.concat([column.astype("string") for column in columns])
        close = parse_numbers(text, options.decimal, delimiter).reshape(len(names), len(cells))
    report.drop("no price", cells.index, np.isnan(close).all(axis=0))
    if len(names) == 1 and (zero := close[0] == 0).any():
        zero[zero] = _suspended(cells[zero], names[0])
        report.drop("price 0 and no trading", cells.index, zero)
        close = np.where(zero, np.nan, close)
    return close


def _suspended(rows: pd.DataFrame, price: str) -> np.ndarray:
    """Of rows whose price is 0, those where the rest of the bar shows that nothing was traded."""
    idle = np.full(len(rows), has_role(price, "zero_when_suspended"))
    for name in named("volume", rows) or named("range", rows):
        idle |= matches(as_text(rows[name]), r"[0.,]*")
    return idle


def _series_name(table: Table, column: str, wide: bool) -> str:
    is_field = not key(column) or has_role(column, "price", "range", "not_price")
    if wide or table.per_ticker or not (is_field or column in prefixed_prices(list(table.cells))):
        return clean_id(column)
    # Binance names its files like BTCUSDT-1h-2024-01, one for each month.
    return (
        clean_id(table.name.split("-")[0] if named("stamped_at_start", table.cells) else table.name)
        or _UNNAMED
    )


def _at_bar_ends(axis: pd.Index, cells: pd.DataFrame, options: ReadOptions, report: FileReport) -> pd.Index:
    """A bar is known at its end, so stamps that are known to mark starts are moved."""
    says_start = any(has_role(name, "stamped_at_start") for name in report.columns["time"]) or (
        named("week_starts_on_sunday", cells) and is_weekly_on_sundays(axis)
    )
    if not (options.stamped == "start" or (options.stamped is None and says_start)):
        return axis
    ends = bar_ends(axis)
    if options.stamped is None and not ends.equals(axis):
        report.notes.append("the stamps mark the bars' starts and were moved to their ends; see --stamped")
    return ends
