"""News as one frame of item_id, timestamp, text, source and clock.

`item_id` is missing on an item that concerns every series. `timestamp` is in UTC, and `clock` says how far
to trust it: "exact", "local" (a time that came with no zone) or "date" (a day that came with no time).
"""

import re
from typing import Any

import numpy as np
import pandas as pd

from dualcast.data.read.aliases import named
from dualcast.data.read.cells import as_text, clean_id
from dualcast.data.read.columns import chosen, dated_rows, id_column, stamp_cells, time_columns
from dualcast.data.read.dates import Stamps, parse_stamps
from dualcast.data.read.options import MAX_TEXT_LENGTH, FileReport, Reading, ReadOptions, listing
from dualcast.data.read.sources import Source, blamed_on, documents_in
from dualcast.data.read.tables import Table, holds_news, load_table, table_from_frame
from dualcast.data.stamps import localise_late
from dualcast.errors import InputError

COLUMNS = ["item_id", "timestamp", "text", "source", "clock"]
CLOCKS = ["exact", "local", "date"]

# FNSPID's converter applied the Eastern offset with the wrong sign, so its "UTC" is 8 to 10 hours early.
_FNSPID_DELAY = np.timedelta64(10, "h")


def read_news(source: Source, **options: Any) -> pd.DataFrame:
    """Read a file, several files or a folder, oldest item first. Options are the fields of `ReadOptions`."""
    reading = scan_news(source, **options)
    reading.log()
    return reading.frame


def scan_news(source: Source, **options: Any) -> Reading:
    """`read_news`, with the account of what was chosen and dropped."""
    settings = ReadOptions(**options)
    parts, reports = [], []
    for document in documents_in(source):
        with blamed_on(document.label):
            table = load_table(document, settings)
            if not document.listed or holds_news(table) or settings.text_column in table.cells:
                reports.append(FileReport(document.label))
                parts.append(_items(table, settings, reports[-1]))
    if not parts:
        raise InputError(f"{source}: found no file of news")
    return _reading(parts, reports)


def as_news(data: Any, **options: Any) -> pd.DataFrame:
    """The frame that `read_news` gives, from paths or a DataFrame."""
    if not isinstance(data, pd.DataFrame):
        return read_news(data, **options)
    if data.columns.tolist() == COLUMNS and isinstance(data["timestamp"].dtype, pd.DatetimeTZDtype):
        return data
    settings, report = ReadOptions(**options), FileReport("news")
    reading = _reading([_items(table_from_frame(data, "news", settings), settings, report)], [report])
    reading.log()
    return reading.frame


def no_news() -> pd.DataFrame:
    return pd.DataFrame(columns=COLUMNS).astype({"timestamp": "datetime64[us, UTC]"})


def _reading(parts: list[pd.DataFrame], reports: list[FileReport]) -> Reading:
    items = pd.concat(parts, ignore_index=True)
    frame = items.drop_duplicates(["item_id", "timestamp", "text"])
    return Reading(
        frame.sort_values("timestamp", kind="stable", ignore_index=True), reports, len(items) - len(frame)
    )


def _items(table: Table, options: ReadOptions, report: FileReport) -> pd.DataFrame:
    cells = table.cells
    if cells.empty:
        cells = pd.DataFrame({"timestamp": pd.DatetimeIndex([]), "text": pd.Series(dtype="string")})
        options = ReadOptions()
    times, texts, id_name = (
        time_columns(cells, options),
        _text_columns(cells, options),
        id_column(cells, options),
    )
    if not times:
        raise InputError(f"found no time column among {listing(cells)}; name it with --time-column")
    report.columns = {"time": times, "id": [id_name] if id_name else [], "text": texts}

    stamps = stamp_cells(cells, times)
    text = _joined_text(cells, texts)
    dated, written = dated_rows(cells, stamps, report), (text != "").to_numpy(dtype=bool)
    report.drop("no text", cells.index, dated & ~written)
    cells, stamps, text = cells[dated & written], stamps[dated & written], text[dated & written]

    moments, clock = _moments(parse_stamps(stamps, options.date_order), options.timezone)
    if "clock" in cells and cells["clock"].isin(CLOCKS).all():
        clock = cells["clock"].to_numpy()  # a frame from `read_news` that was saved
    elif named("clock_runs_early", cells):
        moments = np.where(clock == "date", moments, moments + _FNSPID_DELAY)
        report.notes.append("FNSPID's times run early, so they were delayed by 10 hours")
    sources = named("source", cells)
    items = pd.DataFrame(
        {
            "item_id": _tickers(cells[id_name]) if id_name else None,
            "timestamp": pd.DatetimeIndex(moments, tz="UTC"),
            "text": text,
            "source": _text(cells[sources[0]]) if sources else "",
            "clock": pd.Categorical(clock, CLOCKS),
        },
        index=cells.index,
    )
    return items.explode("item_id").astype({"item_id": "string"})


def _text_columns(cells: pd.DataFrame, options: ReadOptions) -> list[str]:
    if options.text_column is not None:
        return [chosen(cells, options.text_column)]
    if found := named("headline", cells)[:1] + named("body", cells)[:1]:
        return found
    raise InputError(f"found no text column among {listing(cells)}; name it with --text-column")


def _text(cells: pd.Series) -> pd.Series:
    return as_text(cells).to_pandas().set_axis(cells.index)


def _joined_text(cells: pd.DataFrame, names: list[str]) -> pd.Series:
    """The headline, then any summary that says more."""
    text, *others = (_text(cells[name]) for name in names)
    for other in others:
        text = (text + " | " + other).mask((other == "") | (other == text), text).mask(text == "", other)
    if len(text) and (lengths := text.str.len()).max() > MAX_TEXT_LENGTH:
        raise InputError(
            f"the text in row {lengths.idxmax()} is over the limit of {MAX_TEXT_LENGTH:,} characters"
        )
    return text


def _moments(stamps: Stamps, zone: str | None) -> tuple[np.ndarray, np.ndarray]:
    """UTC and the kind of clock. Feeds write midnight when they know only the date."""
    naive = np.isnat(stamps.offset)
    assumed = localise_late(stamps.wall, zone) if zone else stamps.wall
    clock = np.select([stamps.at_midnight, naive & (zone is None)], ["date", "local"], "exact")
    return np.where(naive, assumed, stamps.wall - stamps.offset), clock


def _tickers(cells: pd.Series) -> list[list[str]]:
    if cells.dtype == object:
        return [_ticker_list(cell) for cell in cells]
    codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    lists = [_ticker_list(cell) for cell in distinct.tolist()]
    return [lists[code] for code in codes]


def _ticker_list(cell: Any) -> list[str]:
    """From "AAPL", "AAPL,MSFT", a list, a list that was saved as text, or a list of records."""
    if isinstance(cell, dict):
        return [ticker for name in named("id", cell)[:1] for ticker in _ticker_list(cell[name])]
    if isinstance(cell, list | tuple | np.ndarray):
        return [ticker for entry in cell for ticker in _ticker_list(entry)]
    if isinstance(cell, str) and "{" in cell:
        return re.findall(r"""['"](?:ticker|symbol)['"]: *['"]([^'"]+)""", cell)
    words = [word.strip("[]'\" ") for word in re.split("[,;|]", cell)] if isinstance(cell, str) else [cell]
    return [ticker for ticker in map(clean_id, words) if ticker]
