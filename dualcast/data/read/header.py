"""Finding the column names among the first rows of a sheet or a text file."""

import re
from collections import Counter
from collections.abc import Sequence

from dualcast.data.read.aliases import BINANCE_HEADER, has_role
from dualcast.data.stamps import looks_like_stamp

Row = Sequence[str]
Name = str | tuple[str, str]

_NUMBER = re.compile(r"\W*\d[\d.,\s]*(e[+-]?\d+)?\W*", re.IGNORECASE)
_BAR_FIELDS = ("open", "high", "low", "close", "volume")


def find_header(rows: Sequence[Row]) -> tuple[list[Name], int]:
    """The columns' names, and the position of the first row below them."""
    filled = [(at, [cell.strip() for cell in row]) for at, row in enumerate(rows) if "".join(row).strip()]
    cells = [row for _, row in filled]
    line = _header_line(cells)
    if line is None:
        at, row = next(((at, row) for at, row in filled if _is_dated(row)), filled[0])
        return list(_usual_names(row)), at
    header = cells[line]
    if line >= 2 and not any(header[1:]) and any(cells[line - 1][1:]):
        # yfinance: a row of fields, a row of tickers, and a row that names only the dates.
        pairs = zip(cells[line - 2][1:], cells[line - 1][1:], strict=False)
        return [header[0], *pairs], filled[line][0] + 1
    return list(header), filled[line][0] + 1


def _header_line(rows: list[list[str]]) -> int | None:
    dated = [_is_dated(row) for row in rows]
    for line, row in enumerate(rows):
        if (
            not dated[line]
            and any(dated[line + 1 : line + 3])
            and any(has_role(cell, "time") for cell in row)
        ):
            widest_below = max(map(len, rows[line + 1 : line + 3]))
            if 2 * len(row) > widest_below and not any(cell.endswith(":") for cell in row):
                return line
    if any(dated):
        first = dated.index(True)
        return first - 1 if first and (_filled(rows[first - 1]) > 1 or rows[first - 1][0] == "") else None
    usual = Counter(map(_filled, rows)).most_common(1)[0][0]
    line = next(line for line, row in enumerate(rows) if _filled(row) >= usual or row[0] == "")
    return None if all(_NUMBER.fullmatch(cell) for cell in rows[line] if cell) else line


def _filled(row: Row) -> int:
    return sum(map(bool, row))


def _is_dated(row: Row) -> bool:
    return _filled(row) > 1 and any(map(looks_like_stamp, row[:20]))


def _usual_names(row: Row) -> Sequence[str]:
    """Names for a file that has none: Binance's, MetaTrader's, or a date and a price."""
    if len(row) == 1:
        return ["close"]
    if looks_like_stamp(row[0]):
        if len(row) == len(BINANCE_HEADER) and row[0].isdigit():
            return BINANCE_HEADER
        stamp = ["date", "time"] if re.fullmatch(r"\d\d?:\d\d(:\d\d)?", row[1]) else ["date"]
        rest = row[len(stamp) :]
        if len(rest) == 1:
            return [*stamp, "close" if _NUMBER.fullmatch(rest[0]) else "text"]
        if len(rest) == len(_BAR_FIELDS) and _is_bar(rest):
            return [*stamp, *_BAR_FIELDS]
    return [""] * len(row)


def _is_bar(cells: Row) -> bool:
    try:
        first, high, low, last = map(float, cells[:4])
    except ValueError:
        return False
    return low <= min(first, last) and max(first, last) <= high
