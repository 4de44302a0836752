"""The tables in a broker's file. It may hold one for each account, and others of trades or summaries."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice, pairwise, takewhile
from typing import Any

import pandas as pd

from dualcast.data.currencies import WRITTEN, code_of
from dualcast.data.read.cells import BOOK_WORDS, has_role, key
from dualcast.data.read.delimited import HEAD_ROWS, read_ragged
from dualcast.data.read.options import FileReport, ReadOptions, check_shape, listing
from dualcast.data.read.sources import Document
from dualcast.data.read.tables import Table, format_of, load_table, named_table, read_sheet, table_from_frame
from dualcast.errors import InputError

AMOUNTS = ("weight", "value", "notional", "shares")
NUMBER = re.compile(r"\W{0,4}\d[\d.,'’\s]*([eE][+-]?\d+)?[kKmM\W]{0,3}")
MOST_ROWS, MOST_TABLES = 200_000, 1000
_MOST_LOTS = 8  # With more dated rows for each id, a file is taken for prices.
_LARGEST_GUESS = 2**22  # Bytes. A larger file is a book only if it is said to be.

_COLUMNS = {role: re.compile(pattern, re.VERBOSE) for role, pattern in BOOK_WORDS["columns"].items()}
_IDS = ("ticker", "code", "name", "description")


def role_of(name: str) -> str:
    """What a column holds in a portfolio. Its name may add a currency, or say that it is local or base."""
    return _role_of(name[:100])


@lru_cache(maxsize=2**12)
def _role_of(name: str) -> str:
    bare = re.sub(r"(?i)\b(?:in|en|em|i|w) +(?=\0)", "", WRITTEN.sub("\0", name.replace("_", " ")))
    for own in key(name), re.sub("^(?:local|base)|(?:in)?(?:local|base)(?:currency)?$", "", key(bare)):
        if role := next((role for role, pattern in _COLUMNS.items() if pattern.fullmatch(own)), None):
            return role
    return "id" if has_role(name, "id") else "price" if has_role(name, "price") and len(name) > 2 else ""


def book_tables(document: Document, options: ReadOptions, report: FileReport) -> tuple[list[Table], str]:
    """Those of positions, each with the lines above it as its notes, and any base currency that is stated."""
    rows: list[list[Any]]
    delimiter, form = None, format_of(document)
    if form == "json" and (frame := _json_book(document, options)) is not None:
        return [table_from_frame(frame, "")], ""
    if form in ("json", "parquet"):
        return [load_table(document, options)], ""
    if form == "workbook":
        rows = read_sheet(document.content, options.sheet, report.notes, "positions", _holds_positions)
    else:
        check_rows(document.content.count(b"\n"))
        rows, delimiter = read_ragged(document.content, options, report.notes)
    check_rows(len(rows))
    check_shape(len(rows), max(map(len, rows)))
    text = [[str(cell).strip() for cell in row] for row in rows]
    if len(starts := _headers(text)) > MOST_TABLES:
        raise InputError(f"it has {len(starts):,} tables; the limit is {MOST_TABLES:,}")
    spans = list(zip(starts, [*starts[1:], len(rows)], strict=True))
    if len({tuple(text[start]) for start in starts}) > 1:
        kept = [span for span in spans if _lists_positions(text[span[0]])] or spans[:1]
        if passed := [start + 1 for start, stop in spans if (start, stop) not in kept]:
            report.note(f"the tables at rows {listing(passed)} hold no positions".replace("'", ""))
        spans = kept
    bases = [code_of(b) for row in text[:HEAD_ROWS] for a, b in pairwise(row) if key(a) == "basecurrency"]
    return [_table(rows, text, *span, delimiter) for span in spans], max(bases, default="")


def is_book(document: Document, options: ReadOptions) -> bool:
    """Whether a file holds positions. Prices, news and events have times, and many rows for each id."""
    with suppress(InputError):
        if len(document.content) < _LARGEST_GUESS:
            cells = book_tables(document, options, FileReport(""))[0][0].cells
            roles = {name: role_of(name) for name in cells}
            ids = max(
                (cells[name].astype(str).nunique() for name in cells if roles[name] in ("id", *_IDS)),
                default=0,
            )
            if not any(has_role(name, "time") for name in cells):
                return bool(ids and {*roles.values()} & {*AMOUNTS, "amount"})
            return len(cells) < _MOST_LOTS * ids and not {*roles.values()}.isdisjoint(AMOUNTS)
    return False


def check_rows(count: int) -> None:
    if count > MOST_ROWS:
        raise InputError(f"it has {count:,} rows; the limit for a portfolio is {MOST_ROWS:,}")


def _headers(text: list[list[str]]) -> list[int]:
    """The row at which each table begins. A list that was typed may have no header, and begins at -1."""
    marks = [row[1] if row[1:] else "" for row in text]
    if "Header" in marks and "Data" in marks:  # Interactive Brokers says what each row is.
        return [at for at, mark in enumerate(marks) if mark == "Header"]
    starts: list[int] = []
    wordy = [at for at, row in enumerate(text) if not any(map(NUMBER.fullmatch, row))]
    for at in wordy:
        known = list(filter(None, map(role_of, text[at])))
        sized = not {*known}.isdisjoint((*AMOUNTS, "amount"))
        if (
            (len(known) > 1 and (sized or starts))
            or (starts and text[at] == text[starts[0]])
            or (not starts and {*known} & {*AMOUNTS} and any(text[at][1:]))
        ):
            starts.append(at)
    wide = [at for at, row in enumerate(text) if sum(map(bool, row)) > 1]
    if not (starts or wide):
        raise InputError("it needs a column of ids and one of weights, values or shares")
    return starts or [wide[0] if wide[0] in wordy and len(wide) > 1 else -1]


def _lists_positions(header: Sequence[str]) -> bool:
    roles = set(map(role_of, header))
    sized = roles & {*AMOUNTS} or ("amount" in roles and "date" not in roles)
    return bool(sized and roles & {"id", *_IDS} and "activity" not in roles)


def _holds_positions(rows: list[list[str]]) -> bool:
    return any(map(_lists_positions, rows))


def _table(
    rows: list[list[Any]], text: list[list[str]], start: int, stop: int, delimiter: str | None
) -> Table:
    filled = [at for at in range(start + 1, stop) if any(text[at])]
    # The next table's title is no row of this one.
    while filled and stop < len(rows) and sum(map(bool, text[filled[-1]])) == 1:
        filled.pop()
    names = text[start] if start >= 0 else [""] * len(next(row for row in text if any(row[1:])))
    for at in filled:
        if any(text[at][len(names) :]) and any(map(NUMBER.fullmatch, text[at][: len(names)])):
            raise InputError(
                f"row {at + 1} has more fields than the header; quote each value that holds {delimiter!r}"
            )
    body = [(rows[at] + [""] * len(names))[: len(names)] for at in filled]
    cells = pd.DataFrame(body, [at + 1 for at in filled], range(len(names)), dtype=object)
    # A broker's date or account may lie between a title and its header, but no row of another table.
    above = (row for row in reversed(text[: max(start, 0)]) if any(row))
    titles = islice(takewhile(lambda row: not any(map(NUMBER.fullmatch, row)), above), 3)
    return named_table(cells, names, "", [" ".join(row).strip() for row in titles], delimiter)


def _json_book(document: Document, options: ReadOptions) -> pd.DataFrame | None:
    """The shapes that only a portfolio has. It has no times, by which the other readers find records."""
    with suppress(ValueError, RecursionError):
        value = json.loads(
            document.content.decode(options.encoding or json.detect_encoding(document.content))
        )
        if records := list(_records(value, {})):
            return pd.DataFrame(records, dtype=object)
        if isinstance(value, dict) and not any(isinstance(own, list | dict) for own in value.values()):
            # An id that is given twice is two lots.
            pairs = json.loads(document.content, object_pairs_hook=list)
            return pd.DataFrame(pairs, columns=["item_id", "weight"], dtype=object)
    return None


def _records(value: Any, known: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each object with an amount, at any depth. One that has no id takes its key."""
    if isinstance(value, list):
        for part in value:
            yield from _records(part, {})
    if not isinstance(value, dict):
        return
    inner = [
        record
        for name, part in value.items()
        if role_of(name) not in (*AMOUNTS, "price")
        and not re.search(r"(?i)order|trade|transaction|lots", name)
        for record in _records(part, {"item_id": name} if not role_of(name) else {})
    ]
    fields = {
        name: cell
        for part in (*value.values(), value)
        if isinstance(part, dict)
        for name, cell in part.items()
    }
    fields = {name: cell for name, cell in fields.items() if not isinstance(cell, list | dict)}
    roles = set(map(role_of, fields))
    # Such as {"positions": {"KO": 5}}, or columns.
    envelope = any(
        part
        and (isinstance(part, list) or (isinstance(part, dict) and role_of(name) in (*AMOUNTS, "amount")))
        for name, part in value.items()
    )
    if inner:
        yield from inner
        money = [name for role in ("value", "shares") for name in inner[0] if role_of(name) == role]
        ids = [name for name in inner[0] if role_of(name) in ("id", "ticker")]
        if money and ids and "cash" in fields and "cash" in value:
            yield {ids[0]: "cash", money[0]: value["cash"]}
    elif roles & {*AMOUNTS} and not envelope:
        named = roles & {"id", "ticker", "code"}
        if named or known or "name" in roles:
            yield fields if named else known | fields
