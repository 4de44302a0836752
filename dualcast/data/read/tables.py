"""Every file format as one kind of table, with named columns and numbered rows."""

import io
import json
import zipfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from dualcast.data.read.aliases import named
from dualcast.data.read.dates import looks_like_stamp
from dualcast.data.read.delimited import HEAD_ROWS, find_header, read_delimited
from dualcast.data.read.options import ReadOptions, check_shape, check_size
from dualcast.data.read.sources import Document
from dualcast.errors import InputError


@dataclass(frozen=True)
class Table:
    cells: pd.DataFrame
    """Columns have distinct names. The index is the row's number, as a spreadsheet would show it."""
    name: str
    """The id of its series, if it names none itself."""
    delimiter: str | None = None
    per_ticker: bool = False
    """Whether each column is one ticker's price."""


def load_table(document: Document, options: ReadOptions) -> Table:
    content, suffix, name = document.content, document.name.suffix.lower(), document.name.stem
    if content.startswith(b"PAR1") or suffix in (".parquet", ".pq"):
        return table_from_frame(_read_parquet(content), name, options)
    if content.startswith(b"PK\3\4") or suffix == ".xlsx":
        rows = _read_sheet(content, options.sheet)
        check_shape(len(rows), max(map(len, rows)))
        names, first = find_header(rows[:HEAD_ROWS])
        cells = pd.DataFrame(rows[first:], index=range(first + 1, len(rows) + 1)).fillna("")
        return _named_table(cells, [*names, *[""] * cells.shape[1]][: cells.shape[1]], name, options)
    if suffix == ".xls":
        raise InputError("the old .xls format is not read; save it as .xlsx or CSV")
    if suffix in (".json", ".jsonl", ".ndjson"):
        return table_from_frame(_read_json(content, options.encoding), name, options)
    cells, names, delimiter = read_delimited(content, options)
    return _named_table(cells, names, name, options, delimiter)


def holds_news(table: Table) -> bool:
    names = table.cells.columns
    return bool(named("headline", names) or named("body", names)) and not named("price", names)


def table_from_frame(frame: pd.DataFrame, name: str, options: ReadOptions) -> Table:
    """An index that holds more than row numbers becomes columns."""
    index, names = frame.index, list(frame.columns)
    if index.name is not None or not pd.api.types.is_integer_dtype(index):
        levels = index.set_names(range(index.nlevels)).to_frame(index=False)
        kept = [at for at, level in enumerate(index.names) if level is None or level not in names]
        frame = pd.concat([levels.iloc[:, kept], frame.reset_index(drop=True)], axis=1, ignore_index=True)
        names = [index.names[at] or "" for at in kept] + names
    return _named_table(frame.set_axis(pd.RangeIndex(1, len(frame) + 1)), names, name, options)


def _named_table(
    cells: pd.DataFrame, names: Sequence[Any], name: str, options: ReadOptions, delimiter: str | None = None
) -> Table:
    pairs = {at: pair for at, pair in enumerate(names) if isinstance(pair, tuple) and all(pair)}
    labels = [str(label[0] if isinstance(label, tuple) else label).strip() for label in names]
    if pairs:
        tickers = _tickers(pairs, options.price_column)
        kept = [at for at in range(len(names)) if at not in pairs or at in tickers]
        cells, labels = cells.iloc[:, kept], [tickers.get(at, labels[at]) for at in kept]
    return Table(cells.set_axis(_distinct(labels), axis=1), name, delimiter, per_ticker=bool(pairs))


def _tickers(pairs: dict[int, tuple[Any, ...]], price_column: str | None) -> dict[int, str]:
    """Of columns named by a field and a ticker, in either order, the tickers of those that hold prices."""
    for side in (0, 1):
        fields = dict.fromkeys(str(pair[side]) for pair in pairs.values())
        chosen = [price_column] if price_column in fields else [] if price_column else named("price", fields)
        if len(chosen) == 1:
            return {at: str(pair[1 - side]) for at, pair in pairs.items() if pair[side] == chosen[0]}
    raise InputError(
        "the columns have two rows of names, but no one price field; name it with --price-column"
    )


def _distinct(labels: list[str]) -> list[str]:
    seen: Counter[str] = Counter()
    names = []
    for position, label in enumerate(labels, start=1):
        seen[label] += 1
        if not label or label.startswith("Unnamed: "):
            names.append(f"(column {position})")
        else:
            names.append(label if seen[label] == 1 else f"{label} ({seen[label]})")
    return names


def _read_parquet(content: bytes) -> pd.DataFrame:
    file = pyarrow.parquet.ParquetFile(pa.BufferReader(content))
    check_shape(file.metadata.num_rows, file.metadata.num_columns)
    check_size(sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups)))
    return file.read().to_pandas(date_as_object=False)


def _read_sheet(content: bytes, sheet: str | None) -> list[list[str]]:
    import openpyxl

    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        check_size(sum(member.file_size for member in archive.infolist()))
    try:
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        sheets = {page.title: _sheet_rows(page) for page in book.worksheets if sheet in (None, page.title)}
    except (KeyError, ValueError, TypeError, SyntaxError) as error:
        raise InputError(f"it is not a readable xlsx workbook: {error}") from error
    filled = [title for title, rows in sheets.items() if any(map(any, rows[:HEAD_ROWS]))]
    dated = [title for title in filled if _dated_rows(sheets[title]) > 2]
    if len(dated or filled) != 1:
        problem = "several sheets hold tables" if filled else "found no sheet with a table"
        raise InputError(f"{problem}; choose among {', '.join(book.sheetnames)} with --sheet")
    return sheets[(dated or filled)[0]]


def _sheet_rows(page: Any) -> list[list[str]]:
    page.reset_dimensions()  # some programs record a wrong extent
    return [["" if cell is None else str(cell) for cell in row] for row in page.iter_rows(values_only=True)]


def _dated_rows(rows: list[list[str]]) -> int:
    return sum(any(map(looks_like_stamp, row)) for row in rows[:HEAD_ROWS])


def _read_json(content: bytes, encoding: str | None) -> pd.DataFrame:
    try:
        text = content.decode(encoding or json.detect_encoding(content)).strip()
        first, end = json.JSONDecoder().raw_decode(text)
        lines = [json.loads(line) for line in text[end:].split("\n") if line.strip()]
        return _json_frame([first, *lines] if lines else first)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"it is not a table in JSON or JSON Lines: {error}") from None


def _json_frame(value: Any) -> pd.DataFrame:
    """Records, columns or rows keyed by date, at the top or in the largest field of an envelope."""
    if isinstance(value, list):
        if value and isinstance(value[0], list):
            names, first = find_header([[str(cell) for cell in row] for row in value[:HEAD_ROWS]])
            return pd.DataFrame(value[first:], columns=names)
        return pd.DataFrame(value)
    if not isinstance(value, dict) or not value:
        raise ValueError("expected a list of records")
    if {"columns", "data"} <= value.keys():
        return pd.DataFrame(value["data"], index=value.get("index"), columns=value["columns"])
    if all(looks_like_stamp(name) or name == str(at) for at, name in enumerate(value)):
        return pd.DataFrame.from_dict(value, orient="index")
    nested = {name: field for name, field in value.items() if isinstance(field, list | dict)}
    if len(nested) < len(value) and named("time", value.keys() - nested.keys()):
        return pd.DataFrame([value])
    if not nested:
        raise ValueError(f"it holds only {str(value)[:200]}")
    tables = {
        name: field for name, field in nested.items() if any(isinstance(x, dict) for x in _items(field))
    }
    if not tables:
        frame = pd.DataFrame(nested)
        return frame.reset_index(drop=True) if named("time", nested) else frame
    if len(tables) > 1 and all(isinstance(field, list) for field in tables.values()):
        return pd.concat(
            {name: pd.DataFrame(rows) for name, rows in tables.items()}, names=["item_id", "row"]
        )
    return _json_frame(max(tables.values(), key=len))


def _items(field: list[Any] | dict[str, Any]) -> Any:
    return field.values() if isinstance(field, dict) else field
