"""Rows of text: CSV and its relatives, and the header among the first rows of any table."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dualcast.data.read.cells import as_text, has_role
from dualcast.data.read.dates import looks_like_stamp
from dualcast.data.read.options import ReadOptions, check_shape
from dualcast.errors import InputError

Row = Sequence[str]
Name = str | tuple[str, str]
HeaderFinder = Callable[[Sequence[Row], list[str]], tuple[list[Name], int]]

HEAD_ROWS = 100
_HEAD_BYTES = 2**21
_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "gb18030", "cp1252"]
_DELIMITERS = "\t;|,"
_NUMBER = re.compile(r"\W{0,9}\d[\d.,\s]{0,40}(e[+-]?\d+)?\W{0,9}", re.IGNORECASE)
_BINANCE = (
    *("open_time", "open", "high", "low", "close", "volume", "close_time", "quote_volume", "count"),
    *("taker_buy_volume", "taker_buy_quote_volume", "ignore"),
)


def read_delimited(
    content: bytes, options: ReadOptions, notes: list[str], find: HeaderFinder
) -> tuple[pd.DataFrame, list[Name], str]:
    """The cells below the header, indexed by row number; the header; and the delimiter."""
    content = _as_utf8(content, options.encoding, notes)
    head = content[:_HEAD_BYTES].decode(errors="ignore")
    if not head.strip(_DELIMITERS + ' "\r\n').strip():
        raise InputError("the file is empty")
    quoted = options.quotes != "text"
    delimiter = options.delimiter or _delimiter(head, quoted)
    rows = _rows(head, delimiter, quoted)
    names, first = find(rows, notes)
    width = max(len(names), _usual_width(rows[first:])[0])
    lines = (content.count(b"\n", 0, -1) or content.count(b"\r", 0, -1)) + 1
    check_shape(lines, width)

    def below_header(quoted: bool) -> tuple[pd.DataFrame, list[int]]:
        cells, overfull = _cells(content, delimiter, width, quoted)
        overfull += cells.index[(cells.iloc[:, len(names) :] != "").any(axis=1)].tolist()
        return cells.loc[first + 1 :], [number for number in overfull if number > first]

    (cells, overfull), joined = below_header(quoted), None
    if options.quotes is None and 0 < len(cells) < lines - first and b'"' in content:
        joined = _joined_row(cells, rows[first:], delimiter, unbalanced=content.count(b'"') % 2 == 1)
        if joined is not None:
            problem = f'a quotation mark (") in row {joined} is not closed there, so that rows run together'
            fix = "remove it" if overfull else "remove it, or give --quotes csv if the text does run on"
            cells, overfull = below_header(quoted=False)
            if overfull:
                raise InputError(f"{problem}; {fix}")
            notes.append(f"{problem}; each line was read as a row, which --quotes csv prevents")
    if options.quotes is None and joined is None and _quotes_within_text(content, delimiter):
        plain, too_wide = below_header(quoted=False)
        cells = cells if too_wide or len(plain) != len(cells) else plain
    if overfull:
        raise InputError(
            f"row {min(overfull)} has more fields than the header; quote each value that holds {delimiter!r}"
        )
    return cells, names + [""] * (width - len(names)), delimiter


def _as_utf8(content: bytes, encoding: str | None, notes: list[str]) -> bytes:
    # Valid UTF-8 is taken at its word: charset-normalizer would read an id such as "ñ" as Chinese.
    if encoding is None and not _is_utf8(content):
        from charset_normalizer import from_bytes

        match = from_bytes(content, cp_isolation=_ENCODINGS, threshold=1.0, preemptive_behaviour=False).best()
        if match is None:
            raise InputError("it is not text in a known encoding; name one with --encoding")
        encoding = match.encoding
        notes.append(f"the text was read as {encoding}; --encoding names another")
    try:
        utf8 = content.decode(encoding).encode() if encoding else content
    except UnicodeError as error:
        raise InputError(f"it is not {encoding} text ({error}); name another with --encoding") from None
    if b"\0" in utf8:
        raise InputError("it is not a text table, a workbook or Parquet")
    return utf8.removeprefix(codecs.BOM_UTF8)


def _is_utf8(content: bytes) -> bool:
    return b"\0" not in content and (
        content.isascii() or content.decode(errors="replace").encode() == content
    )


def _rows(text: str, delimiter: str, quoted: bool) -> list[list[str]]:
    # Only the layout is wanted here, so lines may be cut short of the csv module's limit on a field.
    lines = (
        line if len(line) < 10**5 or line.count(delimiter) > 1000 else line[:1000]
        for line in io.StringIO(text, newline="")
    )
    rows: list[list[str]] = []
    try:
        rows.extend(islice(csv.reader(lines, delimiter=delimiter), HEAD_ROWS) if quoted else ())
    except csv.Error:
        return rows or [[text[:100]]]
    return rows or [
        [_unquoted(cell) for cell in line.rstrip("\r\n").split(delimiter)]
        for line in islice(lines, HEAD_ROWS)
    ]


def _unquoted(cell: str) -> str:
    return cell[1:-1] if re.fullmatch(r'"[^"]*"', cell) else cell


def _usual_width(rows: list[list[str]]) -> tuple[int, int]:
    """The commonest number of fields, and the number of rows that have it."""
    return max(Counter(len(row) for row in rows if row).items(), key=lambda pair: pair[::-1], default=(0, 0))


def _delimiter(head: str, quoted: bool) -> str:
    """The one that gives most rows one width. `csv.Sniffer` would split `2024-01-02;12,5` at its comma."""

    def agreement(delimiter: str) -> int:
        if delimiter not in head:
            return 0
        rows = [row for row in _rows(head, delimiter, quoted) if len(row) > 1]
        # A stray quotation mark hides the rows below it, though nearly all lines have one width.
        lines = [row for row in _rows(head, delimiter, quoted=False) if any(row)] if '"' in head else []
        width, alike = _usual_width(lines)
        return max(
            _usual_width(rows)[1],
            alike if width > 1 and alike > 0.9 * len(lines) and delimiter == "\t" else 0,
        )

    best = max(_DELIMITERS, key=agreement)
    return best if agreement(best) else ","


def _cells(content: bytes, delimiter: str, width: int, quoted: bool) -> tuple[pd.DataFrame, list[int]]:
    """Every row, and the numbers of those with more than `width` fields."""
    names = [str(position) for position in range(width)]
    ragged: dict[int, str] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        ragged[row.number] = row.text
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.BufferReader(content if content.endswith((b"\n", b"\r")) else content + b"\n"),
        # Rows are numbered only when one thread reads them.
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**24),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            quote_char='"' if quoted else False,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
    )
    if not quoted:
        table = pa.table([pc.replace_substring_regex(cells, r'^"([^"]*)"$', r"\1") for cells in table], names)
    cells = table.to_pandas()
    numbers = pd.RangeIndex(1, len(cells) + len(ragged) + 1)
    if not ragged:
        return cells.set_axis(numbers), []
    rows = {number: (_rows(text, delimiter, quoted) or [[]])[0] for number, text in ragged.items()}
    overfull = [number for number, row in rows.items() if any(cell.strip() for cell in row[width:])]
    if 0 < len(rows.get(numbers[-1], ())) < width and not content.endswith((b"\n", b"\r")):
        rows[numbers[-1]].pop()  # the file was cut off, perhaps in the middle of a number
    mended = pd.DataFrame([(row + [""] * width)[:width] for row in rows.values()], list(rows), names)
    return pd.concat([cells.set_axis(numbers.difference(mended.index)), mended]).sort_index(), overfull


def _joined_row(cells: pd.DataFrame, head: list[list[str]], delimiter: str, unbalanced: bool) -> int | None:
    """The first row in which a cell runs over a line's end and takes in the stamp of another row."""
    mark, last = f"\\x{ord(delimiter):02x}", cells.shape[1] - 1
    signs = {rf"\n(?:[^\n{mark}]*{mark}){{{min(max(last, 1), 50)}}}"}
    if stamps := [(at, cell) for row in head for at, cell in enumerate(row[:20]) if looks_like_stamp(cell)]:
        signs = {
            ("\n" if at == 0 else mark) + f'[" ]*{_shape(cell)}[" ]*' + (r"\r?\n" if at == last else mark)
            for at, cell in stamps
            if at == stamps[0][0]
        }
    joined = np.zeros(len(cells), dtype=bool)
    for name in cells:
        text = as_text(cells[name])
        broken = pc.match_substring(text, "\n").to_numpy()
        if broken.any():
            joined |= broken & pc.match_substring_regex(text, "|".join(signs)).to_numpy()
            joined[-1] |= unbalanced and broken[-1]
    return int(cells.index[joined.argmax()]) if joined.any() else None


def _quotes_within_text(content: bytes, delimiter: str) -> bool:
    """A field like `"Buy" says the bank` shows that quotation marks are text, which a parser would eat."""
    mark = f"\\x{ord(delimiter):02x}"
    pattern = rf'[\n{mark}]"[^"\n{mark}]+"(?: *[^"\s{mark}]| +")'
    return (
        b'"' in content and pc.match_substring_regex(pa.scalar(content, pa.large_binary()), pattern).as_py()
    )


def _shape(stamp: str) -> str:
    """A pattern for other stamps that are written like this one, with or without a time."""
    if stamp.strip().isdigit():
        return rf"\d{{{len(stamp.strip())},}}"
    parts = re.findall(r"(\d+)|([^\W\d]+)|(\S)|\s+", stamp.strip())[:5]
    start = "".join(r"\d+" if n else r"\pL+" if word else re.escape(sign) or " +" for n, word, sign in parts)
    return start + r"[^\n]{0,30}?"


def find_header(rows: Sequence[Row], notes: list[str]) -> tuple[list[Name], int]:
    """The columns' names, and the position of the first row below them."""
    filled = [(at, [cell.strip() for cell in row]) for at, row in enumerate(rows) if "".join(row).strip()]
    if not filled:
        raise InputError(f"the first {HEAD_ROWS} rows are empty")
    cells = [row for _, row in filled]
    line = _header_line(cells)
    if line is None:
        top = next((line for line, row in enumerate(cells) if _is_dated(row)), 0)
        names: list[Name] = [*_usual_names(cells[top:])]
        first = filled[top][0]
    else:
        top, names, first = line, list(cells[line]), filled[line][0] + 1
        if line >= 2 and not any(cells[line][1:]) and any(cells[line - 1][1:]):
            # yfinance: a row of fields, a row of tickers, and a row that names only the dates.
            top, names = line - 2, [names[0], *zip(cells[line - 2][1:], cells[line - 1][1:], strict=False)]
        elif line and _holds_units(cells[line], cells[line - 1]):
            top, names = (
                line - 1,
                [above or own for above, own in zip(cells[line - 1], cells[line], strict=False)],
            )
    if top:
        notes.append(f"what lies above row {filled[top][0] + 1} was passed over as a title")
    return names, first


def _header_line(rows: list[list[str]]) -> int | None:
    def dated(start: int, stop: int) -> bool:
        return any(map(_is_dated, rows[start:stop]))

    for line, row in enumerate(rows):
        if any(has_role(cell, "time") for cell in row) and not _is_dated(row) and dated(line + 1, line + 3):
            widest_below = max(map(len, rows[line + 1 : line + 3]))
            if 2 * len(row) > widest_below and not any(cell.endswith(":") for cell in row):
                return line
    usual = Counter(map(_filled, rows)).most_common(1)[0][0]
    starts = [line for line in range(len(rows)) if dated(line, line + 1)]
    # A title may hold a date too, but the row below it does not.
    for first in [line for line in starts if line + 1 in starts][:1] if len(starts) > 2 else starts[:1]:
        column = next(at for at, cell in enumerate(rows[first]) if looks_like_stamp(cell))
        while first and _is_like_data(rows[first - 1], rows[first], column):
            first -= 1  # its date cannot be read, which is an error and not a header
        above = rows[first - 1] if first else []
        return first - 1 if _filled(above) > 1 or above[:1] == [""] else None
    line = next(line for line, row in enumerate(rows) if _filled(row) >= usual or row[0] == "")
    bare = all(_NUMBER.fullmatch(cell) or looks_like_stamp(cell) for cell in rows[line] if cell)
    return None if bare else line


def _is_like_data(row: Row, below: Row, stamp: int) -> bool:
    if len(row) != len(below) or not re.search(r"\d", row[stamp]):
        return False
    return all(
        _NUMBER.fullmatch(own)
        for own, other in zip(row, below, strict=True)
        if _NUMBER.fullmatch(other) and own is not row[stamp]
    )


def _holds_units(row: Row, above: Row) -> bool:
    """As in ($/bbl) under the name of each commodity."""
    units = [cell for cell in row[1:] if cell]
    bracketed = all(re.fullmatch(r"[(\[].*[)\]]", unit) for unit in units)
    repeated = len(set(units)) < len(units) and not any(has_role(unit, "price") for unit in units)
    return len(above) == len(row) and 0 < len(units) <= len({*above[1:]} - {""}) and (bracketed or repeated)


def _filled(row: Row) -> int:
    return sum(map(bool, row))


def _is_dated(row: Row) -> bool:
    return _filled(row) > 1 and any(map(looks_like_stamp, row[:20]))


def _usual_names(rows: Sequence[Row]) -> Sequence[str]:
    """Names for a file that has none: Binance's, a bar's in the usual order, or a date and a price."""
    row = rows[0]
    if len(row) == 1:
        return ["close"]
    if not looks_like_stamp(row[0]):
        return [""] * len(row)
    if len(row) == len(_BINANCE) and row[0].isdigit():
        return _BINANCE
    names = ["date", "time"] if re.fullmatch(r"\d\d?:\d\d(:\d\d)?", row[1]) else ["date"]
    rest = [other[len(names) :] for other in rows if len(other) == len(row)]
    if len(rest[0]) == 1:
        names.append("close" if _NUMBER.fullmatch(rest[0][0]) else "text")
    elif len(rest[0]) >= 4 and sum(_is_bar(*cells[:4]) for cells in rest) > 0.9 * len(rest):
        names += ["open", "high", "low", "close"]
        # Kraken has an average price before the volume.
        average = len(rest[0]) > 5 and all(_is_bar(cells[4], *cells[1:4]) for cells in rest)
        names += ["vwap", "volume"] if average else ["volume"]
    return (names + [""] * len(row))[: len(row)]


def _is_bar(*cells: str) -> bool:
    try:
        first, high, low, last = map(float, cells)
    except ValueError:
        return False
    return low <= min(first, last) and max(first, last) <= high
