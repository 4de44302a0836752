"""CSV and its relatives, as cells of text."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from dualcast.data.read.aliases import BINANCE_HEADER, has_role
from dualcast.data.read.dates import looks_like_stamp
from dualcast.data.read.options import ReadOptions, check_shape
from dualcast.errors import InputError

Row = Sequence[str]
Name = str | tuple[str, str]

HEAD_ROWS = 100
_HEAD_BYTES = 2**21
_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "gb18030", "cp1252"]
_DELIMITERS = "\t;|,"


def read_delimited(content: bytes, options: ReadOptions) -> tuple[pd.DataFrame, list[Name], str]:
    """The cells below the header, indexed by row number; the header; and the delimiter."""
    content = _as_utf8(content, options.encoding)
    head = content[:_HEAD_BYTES].decode(errors="ignore")
    if not head.strip(_DELIMITERS + ' "\r\n'):
        raise InputError("the file is empty")
    delimiter = options.delimiter or _delimiter(head)
    rows = _rows(head, delimiter)
    names, first = find_header(rows)
    width = max(len(names), _usual_width(rows[first:])[0])
    lines = content.count(b"\n", 0, -1) + 1
    check_shape(lines, width)
    cells = _cells(content, delimiter, width, first)
    if content.count(b'"') % 2 and len(cells) < lines:
        raise InputError('a quotation mark (") is never closed, so that rows run together')
    if (extra := (cells.loc[first + 1 :].iloc[:, len(names) :] != "").any(axis=1)).any():
        raise _too_wide(extra.idxmax(), delimiter)
    return cells.loc[first + 1 :], names + [""] * (width - len(names)), delimiter


def _as_utf8(content: bytes, encoding: str | None) -> bytes:
    # Valid UTF-8 is taken at its word: charset-normalizer would read an id such as "ñ" as Chinese.
    if encoding is None and not _is_utf8(content):
        from charset_normalizer import from_bytes

        match = from_bytes(content, cp_isolation=_ENCODINGS, threshold=1.0, preemptive_behaviour=False).best()
        if match is None:
            raise InputError("it is not text in a known encoding; name one with --encoding")
        encoding = match.encoding
    try:
        utf8 = content.decode(encoding).encode() if encoding else content
    except UnicodeError as error:
        raise InputError(f"it is not {encoding} text ({error}); name another with --encoding") from None
    if b"\0" in utf8:
        raise InputError("it is not a text table, an xlsx workbook or Parquet")
    return utf8.removeprefix(codecs.BOM_UTF8)


def _is_utf8(content: bytes) -> bool:
    return b"\0" not in content and (
        content.isascii() or content.decode(errors="replace").encode() == content
    )


def _rows(text: str, delimiter: str) -> list[list[str]]:
    # Only the layout is wanted here, so lines may be cut short of the csv module's limit on a field.
    lines = (
        line if len(line) < 10**5 or line.count(delimiter) > 1000 else line[:1000] for line in _lines(text)
    )
    rows: list[list[str]] = []
    try:
        rows.extend(islice(csv.reader(lines, delimiter=delimiter), HEAD_ROWS))
    except csv.Error:
        return rows or [[text[:100]]]
    return rows


def _lines(text: str) -> io.StringIO:
    return io.StringIO(text, newline="")


def _usual_width(rows: list[list[str]]) -> tuple[int, int]:
    """The commonest number of fields, and the number of rows that have it."""
    return max(Counter(len(row) for row in rows if row).items(), key=lambda pair: pair[::-1], default=(0, 0))


def _delimiter(head: str) -> str:
    """The one that gives most rows one width. `csv.Sniffer` would split `2024-01-02;12,5` at its comma."""

    def agreement(delimiter: str) -> int:
        return _usual_width([row for row in _rows(head, delimiter) if len(row) > 1])[1]

    best = max(_DELIMITERS, key=agreement)
    return best if agreement(best) else ","


def _cells(content: bytes, delimiter: str, width: int, first: int) -> pd.DataFrame:
    names = [str(position) for position in range(width)]
    ragged: dict[int, str] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        ragged[row.number] = row.text
        return "skip"

    cells = pyarrow.csv.read_csv(
        pa.BufferReader(content if content.endswith((b"\n", b"\r")) else content + b"\n"),
        # Rows are numbered only when one thread reads them.
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**24),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
    ).to_pandas()
    numbers = pd.RangeIndex(1, len(cells) + len(ragged) + 1)
    if not ragged:
        return cells.set_axis(numbers)
    rows = {number: _rows(text, delimiter)[0] for number, text in ragged.items()}
    for number, row in rows.items():
        if number > first and any(cell.strip() for cell in row[width:]):
            raise _too_wide(number, delimiter)
    if 0 < len(rows.get(numbers[-1], ())) < width and not content.endswith((b"\n", b"\r")):
        rows[numbers[-1]].pop()  # the file was cut off, perhaps in the middle of a number
    mended = pd.DataFrame([(row + [""] * width)[:width] for row in rows.values()], list(rows), names)
    return pd.concat([cells.set_axis(numbers.difference(mended.index)), mended]).sort_index()


def _too_wide(number: int, delimiter: str) -> InputError:
    return InputError(
        f"row {number} has more fields than the header; quote each value that holds {delimiter!r}"
    )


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
