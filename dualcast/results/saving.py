"""Tables in which a user's text stays text."""

import json
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO

import pandas as pd

from dualcast.data.read.sources import PathLike
from dualcast.data.stamps import stamp_text
from dualcast.errors import InputError
from dualcast.files import atomic_path

TABLE_SUFFIXES = (".csv", ".parquet", ".json")
PATH_SUFFIXES = (".parquet",)
CHART_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")

_FORMULA_START = r"^(\s*[=+\-@]|[\t\r])"


def check_output(path: PathLike, suffixes: Iterable[str] = TABLE_SUFFIXES) -> str:
    """The path's extension, once it is known that a file of that kind can be written there."""
    target = Path(path).expanduser()
    suffix = target.suffix.lower()
    if suffix not in suffixes:
        raise InputError(f"cannot write {path}: its name must end in one of {', '.join(suffixes)}")
    if os.path.isdir(target):
        raise InputError(f"cannot write {path}: it is a folder")
    parent = next(folder for folder in target.absolute().parents if os.path.exists(folder))
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"cannot write {path}: {parent} is not a folder that you can write to")
    return suffix


def write_table(frame: pd.DataFrame, path: PathLike) -> None:
    """Write CSV, Parquet or JSON records, by extension. A failure leaves the target as it was."""
    suffix = check_output(path)
    with atomic_path(path) as scratch:
        if suffix == ".csv":
            write_csv(frame, scratch)
        elif suffix == ".parquet":
            frame.to_parquet(scratch, index=False)
        else:
            _write_json(frame, scratch)


def write_parts(frames: Iterator[pd.DataFrame], path: PathLike) -> None:
    """Write one Parquet file from frames that would not fit in memory together."""
    import pyarrow.parquet

    tables = (pyarrow.Table.from_pandas(frame, preserve_index=False) for frame in frames)
    first = next(tables)
    with atomic_path(path) as scratch, pyarrow.parquet.ParquetWriter(scratch, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def write_csv(frame: pd.DataFrame, target: Path | IO[bytes]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe, which the readers remove."""
    text = frame.select_dtypes(exclude=["number", "bool", "datetime", "datetimetz", "timedelta"])
    safe = frame.copy(deep=False)
    for name in text:
        safe[name] = _defused(text[name])
    header = _defused(pd.Series(frame.columns)).tolist()
    safe.to_csv(target, index=False, header=header, lineterminator="\n")


def _defused(text: pd.Series) -> pd.Series:
    marked = text.astype("string").str.replace(_FORMULA_START, r"'\1", regex=True)
    # Before Python 3.13 a lone carriage return is written unquoted, and would start a new row.
    return marked.str.replace(r"\r\n?", "\n", regex=True)


def _write_json(frame: pd.DataFrame, path: Path) -> None:
    # pandas' own writer rounds to 15 decimal places, which ruins a price of 1e-12.
    cells = frame.astype(object).where(frame.notna() & ~frame.isin([float("inf"), float("-inf")]), None)
    for name in frame.select_dtypes(["datetime", "datetimetz"]):
        cells[name] = pd.Series(stamp_text(pd.Index(frame[name])), frame.index, dtype=object)
    with path.open("w", encoding="utf-8") as file:
        json.dump(cells.to_dict("records"), file, ensure_ascii=False, default=str)
        file.write("\n")
