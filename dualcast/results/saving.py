"""Tables in which a user's text stays text."""

import json
import os
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import IO, Any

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
    write_parts([frame], path)


def write_parts(frames: Iterable[pd.DataFrame], path: PathLike) -> None:
    """The same from frames that need not fit in memory together."""
    write = {".csv": write_csv, ".parquet": _write_parquet, ".json": _write_json}[check_output(path)]
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        write(frames, file)


def _write_parquet(frames: Iterable[pd.DataFrame], file: IO[bytes]) -> None:
    import pyarrow.parquet

    tables = (pyarrow.Table.from_pandas(frame, preserve_index=False) for frame in frames)
    first = next(tables)
    with pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def write_csv(frames: pd.DataFrame | Iterable[pd.DataFrame], file: IO[bytes]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe, which the readers remove."""
    for at, frame in enumerate([frames] if isinstance(frames, pd.DataFrame) else frames):
        text = frame.select_dtypes(exclude=["number", "bool", "datetime", "datetimetz", "timedelta"])
        safe = frame.copy(deep=False)
        for name in text:
            safe[name] = _defused(text[name])
        header = not at and _defused(pd.Series(frame.columns)).tolist()
        safe.to_csv(file, index=False, header=header, lineterminator="\n")


def _defused(text: pd.Series) -> pd.Series:
    marked = text.astype("string").str.replace(_FORMULA_START, r"'\1", regex=True)
    # Before Python 3.13 a lone carriage return is written unquoted, and would start a new row.
    return marked.str.replace(r"\r\n?", "\n", regex=True)


def _write_json(frames: Iterable[pd.DataFrame], file: IO[bytes]) -> None:
    file.write(b"[")
    for at, frame in enumerate(frames):
        records = json.dumps(_records(frame), ensure_ascii=False, default=str)
        file.write(b", " * bool(at) + records[1:-1].encode())
    file.write(b"]\n")


def _records(frame: pd.DataFrame) -> list[Any]:
    # pandas' own writer rounds to 15 decimal places, which ruins a price of 1e-12.
    cells = frame.astype(object).where(frame.notna() & ~frame.isin([float("inf"), float("-inf")]), None)
    for name in frame.select_dtypes(["datetime", "datetimetz"]):
        cells[name] = pd.Series(stamp_text(pd.Index(frame[name])), frame.index, dtype=object)
    return cells.to_dict("records")
