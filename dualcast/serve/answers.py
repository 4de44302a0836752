"""From a forecast to the bytes of an answer: JSON, Arrow or CSV."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any

import numpy as np
import orjson
import pandas as pd
import pyarrow as pa

from dualcast.data import stamp_text
from dualcast.data.calendar.spacing import as_axis
from dualcast.data.stamps import instants
from dualcast.grammar import MAX_HORIZON
from dualcast.results.forecast import Forecast
from dualcast.results.saving import write_csv
from dualcast.serve.wire import ARROW, CSV, JSON, Reply

_ROWS_AT_ONCE = 2048
"""Rows as objects take ten times their bytes, and while they are written no other lane runs."""
_MOST_IN_HEADER = 1800
"""Two such fit in the 4 KiB that a proxy usually allows an answer's head."""


def remarks(forecast: Forecast, notes: Sequence[str]) -> dict[str, Any]:
    revisions = {item_id: own.to_dict() | {"moved": own.moved} for item_id, own in forecast.revisions.items()}
    return {"failures": forecast.failures, "notes": list(dict.fromkeys(notes)), "revisions": revisions}


def table_answer(tables: Mapping[str, Mapping[str, Any]], said: dict[str, Any], accept: str) -> Reply:
    """Tables by name, with what is `said` beside them. Only JSON has room for more than one."""
    if accept == JSON:
        rows = b"".join(b'"%b":%b,' % (name.encode(), records(own)) for name, own in tables.items())
        return Reply(200, b"{%b%b" % (rows, to_json(said)[1:]))
    frame = pd.DataFrame(next(iter(tables.values())))
    if accept == CSV:
        headers = {
            "dualcast-failed": str(len(said["failures"])),
            "dualcast-failed-ids": _in_header(said["failures"]),
            "dualcast-noted": str(len(said["notes"])),
            "dualcast-notes": _in_header(said["notes"]),
        }
        return Reply(200, _csv(frame), CSV, headers)
    table = pa.Table.from_pandas(frame, preserve_index=False, nthreads=1)
    table = table.replace_schema_metadata({key: to_json(value) for key, value in said.items()})
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return Reply(200, sink.getvalue(), ARROW)


def _in_header(texts: Iterable[str]) -> str:
    """A JSON list of the first that fit."""
    taken: list[str] = []
    for text in texts:
        if len(json.dumps([*taken, text])) > _MOST_IN_HEADER:
            break
        taken.append(text)
    return json.dumps(taken)


def to_json(value: Any) -> bytes:
    """Numbers keep every bit, and what is not finite becomes null."""
    return orjson.dumps(value, default=np.ndarray.tolist, option=orjson.OPT_SERIALIZE_NUMPY)


def _csv(frame: pd.DataFrame) -> bytes:
    write_csv(frame, sink := io.BytesIO())
    return sink.getvalue()


def records(columns: Mapping[str, Any]) -> bytes:
    names, arrays, parts = list(columns), list(map(_plain, columns.values())), []
    for first in range(0, len(columns[names[0]]), _ROWS_AT_ONCE):
        cells = [column[first : first + _ROWS_AT_ONCE].tolist() for column in arrays]
        parts.append(orjson.dumps(list(map(dict, map(zip, repeat(names), zip(*cells, strict=True)))))[1:-1])
    return b"[%b]" % b",".join(parts)


def _plain(column: Any) -> np.ndarray:
    if column.dtype.kind != "M":
        masked = column.dtype == "boolean"
        return column.to_numpy(object, na_value=None) if masked else np.asarray(column)
    column = pd.DatetimeIndex(column)
    if len(column) <= MAX_HORIZON:
        return _few_stamps(instants(column).tobytes(), column.dtype)
    codes, distinct = column.factorize()
    return np.array(stamp_text(distinct), object)[codes]


@lru_cache(maxsize=64)
def _few_stamps(ticks: bytes, dtype: Any) -> np.ndarray:
    """Most requests ask for the same coming bars, whose text takes longer than all the numbers'."""
    return np.array(stamp_text(as_axis(np.frombuffer(ticks, dtype.base), getattr(dtype, "tz", None))), object)
