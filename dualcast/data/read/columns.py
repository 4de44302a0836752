"""Choosing the columns of a table that hold times, ids and prices."""

import re

import numpy as np
import pandas as pd

from dualcast.data.read.aliases import has_role, key, named
from dualcast.data.read.cells import as_text, is_numeric, matches
from dualcast.data.read.dates import looks_like_stamp
from dualcast.data.read.options import FileReport, ReadOptions, listing
from dualcast.data.read.tables import Table
from dualcast.errors import InputError

_TIME_OF_DAY = r"\d\d?:\d\d.*|\d{1,6}|"


def chosen(cells: pd.DataFrame, name: str) -> str:
    """The column that an option names, by its name in any case or by its position from 1."""
    if name in cells:
        return name
    alike = [column for column in cells if column.casefold() == name.casefold()]
    alike = alike or [column for column in cells if key(name) and key(column) == key(name)]
    if len(alike) == 1:
        return alike[0]
    if name.isdecimal() and 1 <= int(name) <= cells.shape[1]:
        return cells.columns[int(name) - 1]
    raise InputError(f"there is no column {name!r}; the columns are {listing(cells)}")


def time_columns(cells: pd.DataFrame, options: ReadOptions) -> list[str]:
    """The column of stamps, then any that holds their times of day. Empty if the table has no times."""
    if options.time_column is not None:
        found = [chosen(cells, options.time_column)]
    else:
        candidates = [name for name in cells if has_role(name, "time")]
        dated = [name for name in candidates if _holds_stamps(cells[name])]
        found = named("time", dated) or _unnamed_stamps(cells) or named("time", candidates)
        if len(found) > 1 and not all(cells[name].equals(cells[found[0]]) for name in found):
            raise InputError(f"{listing(found)} could each be the time; choose one with --time-column")
    for name in named("time_of_day", cells) if found else []:
        if name != found[0] and matches(as_text(cells[name].head(20)), _TIME_OF_DAY).mean() > 0.5:
            return [found[0], name]
        if name != found[0] and options.time_column is None and _holds_stamps(cells[name]):
            return [name] if key(found[0]) == "date" else found[:1]
    return found[:1]


def _holds_stamps(cells: pd.Series) -> bool:
    if cells.dtype.kind == "M" or isinstance(cells.dtype, pd.PeriodDtype):
        return True
    sample = [str(cell) for cell in cells.head(30).dropna().tolist() if cell != ""]
    return 2 * sum(map(looks_like_stamp, sample)) > len(sample)


def _unnamed_stamps(cells: pd.DataFrame) -> list[str]:
    """Under a name that says nothing, large numbers count as stamps only in the first column."""
    return [
        name
        for position, name in enumerate(cells.columns[:8])
        if cells[name].dtype.kind != "f"
        and not has_role(name, "price", "volume", "id")
        and _holds_stamps(cells[name])
        and (position == 0 or not str(cells[name].iloc[0]).replace(".", "", 1).isdigit())
    ]


def stamp_cells(cells: pd.DataFrame, columns: list[str]) -> pd.Series:
    """The stamps, with their times of day joined on."""
    if len(columns) == 1:
        return cells[columns[0]]
    date, time = (as_text(cells[name]).to_pandas().set_axis(cells.index) for name in columns)
    digits = time.str.fullmatch(r"\d+")
    if digits.any():
        width = 4 if time[digits].str.len().max() <= 4 else 6
        time = time.mask(
            digits, time.str.zfill(width).str.replace(r"^(\d\d)(\d\d)(\d*)$", r"\1:\2:\3", regex=True)
        )
    date = date.str.replace(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", regex=True).str.removesuffix(" 00:00:00")
    return (date + " " + time.str.rstrip(":")).where(date != "", "")


def id_column(cells: pd.DataFrame, options: ReadOptions) -> str | None:
    if options.id_column is not None:
        return None if options.id_column == "" else chosen(cells, options.id_column)
    candidates = [name for name in cells if has_role(name, "id") and not _counts_rows(name, cells[name])]
    return next(iter(named("id", candidates)), None)


def _counts_rows(name: str, cells: pd.Series) -> bool:
    """A column called `id` may number the rows, and one called CODE may be that ticker's prices."""
    if key(name) in ("itemid", "uniqueid") or len(cells) < 2:
        return False
    head = cells.head(1000).astype("string")
    return bool(head.str.fullmatch(r"\d+\.\d*[1-9]\d*").any() or (key(name) == "id" and head.is_unique))


def price_columns(table: Table, taken: list[str], has_ids: bool, options: ReadOptions) -> list[str]:
    """One column, or in a wide table one for each series."""
    cells = table.cells
    free = [name for name in cells if name not in taken]
    if table.per_ticker:
        return free
    if options.price_column is not None:
        return [chosen(cells, options.price_column)]
    found = [] if options.wide else named("price", free) or prefixed_prices(free)
    if found and (has_ids or not _is_one_of_many(found[0], cells[free])):
        if not all(cells[name].equals(cells[found[0]]) for name in found[1:]):
            raise InputError(f"{listing(found)} could each be the price; choose one with --price-column")
        return found[:1]
    numeric = [name for name in free if is_numeric(cells[name]) and not _is_filler(name, cells[name])]
    fields = [name for name in numeric if has_role(name, "range", "volume", "not_price")]
    # LOW and OPEN are tickers, unless they come with the other fields of a bar.
    bar_like = (
        any(not name.isupper() for name in fields) or {"HIGH", "LOW"} <= {*fields} or "VOLUME" in fields
    )
    unnamed = len(numeric) > 1 and any(key(name) == "" for name in numeric)
    if not numeric or (not options.wide and (bar_like or unnamed or (has_ids and len(numeric) > 1))):
        raise InputError(f"found no price column among {listing(cells)}; name it with --price-column")
    if repeated := [name for name in numeric if f"{name} (2)" in numeric]:
        raise InputError(f"two columns are named {repeated[0]!r}; choose one with --price-column")
    return numeric


def _is_one_of_many(name: str, cells: pd.DataFrame) -> bool:
    """Beside AAPL and MSFT, NAV is a ticker, and beside Walmart, Target is a company."""
    if name.islower() or not has_role(name, "maybe_a_series"):
        return False
    others = [
        other
        for other in cells
        if key(other) and not has_role(other, "price", "range", "volume", "not_price")
    ]
    return any(is_numeric(cells[other]) for other in others)


def prefixed_prices(names: list[str]) -> list[str]:
    """Fields that carry a ticker or a currency, such as AAPL.Open and AAPL.Close."""
    words = {name: [word for word in re.split(r"[._ ]", name) if len(word) > 3] for name in names}
    if not any(has_role(word, "range", "volume") for name in names for word in words[name] if word != name):
        return []
    best = named("price", (word for name in names for word in words[name]))
    return [name for name in names if set(best) & set(words[name])]


def _is_filler(name: str, cells: pd.Series) -> bool:
    """A column of row numbers, or one with neither a name nor a value."""
    if key(name) not in ("", "index", "id", "row", "no"):
        return False
    numbers = pd.to_numeric(cells.head(50), errors="coerce").dropna().to_numpy()
    return bool((np.diff(numbers) == 1).all())


def dated_rows(cells: pd.DataFrame, stamps: pd.Series, report: FileReport) -> np.ndarray:
    """False for empty rows, and those with no digit in their stamp: totals, notes, repeated headers."""
    if stamps.dtype.kind in "Miuf":
        dated = stamps.notna().to_numpy()
    else:
        dated = matches(as_text(stamps), r"(?s).*\d.*")
    if not dated.all():
        rest = cells[~dated]
        filled = (rest.notna() & (rest.astype("string") != "")).any(axis=1).to_numpy(dtype=bool)
        report.drop("no date", rest.index, filled)
    return dated
