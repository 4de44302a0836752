"""From a forecast to the bytes of an answer: JSON, Arrow or CSV, or all that the page shows."""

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

from dualcast.data import schedule_of, stamp_text
from dualcast.data.calendar.schedule import all_stamps
from dualcast.data.calendar.spacing import as_axis
from dualcast.data.checks import Track
from dualcast.data.read.options import Reading
from dualcast.data.stamps import instants
from dualcast.features.seasonality import event_bars
from dualcast.forecaster import History
from dualcast.grammar import MAX_HORIZON
from dualcast.results.forecast import Forecast
from dualcast.results.revision import Revision
from dualcast.results.risk import PORTFOLIO, Risk
from dualcast.results.saving import write_csv
from dualcast.serve.bodies import Inputs
from dualcast.serve.wire import ARROW, CSV, JSON, Reply

_ROWS_AT_ONCE = 2048
"""Rows as objects take ten times their bytes, and while they are written no other lane runs."""
_MOST_FANS, _MOST_IN_TABLE, _MOST_FILES = 48, 200, 20
_MOST_IN_HEADER = 1800
"""Two such fit in the 4 KiB that a proxy usually allows an answer's head."""


def remarks(forecast: Forecast, notes: Sequence[str]) -> dict[str, Any]:
    revisions = {item_id: own.to_dict() | {"moved": own.moved} for item_id, own in forecast.revisions.items()}
    return {"failures": forecast.failures, "notes": list(dict.fromkeys(notes)), "revisions": revisions}


def table_answer(tables: Mapping[str, Mapping[str, Any]], said: dict[str, Any], accept: str) -> Reply:
    """Tables by name, with what is `said` beside them. A format but JSON has one, and less room for that."""
    if accept == JSON:
        rows = b"".join(b'"%b":%b,' % (name.encode(), _records(own)) for name, own in tables.items())
        return Reply(200, b"{%b%b" % (rows, _json(said)[1:]))
    frame = pd.DataFrame(*tables.values())
    if accept == CSV:
        headers = {
            "dualcast-failed": str(len(said["failures"])),
            "dualcast-failed-ids": _in_header(said["failures"]),
            "dualcast-noted": str(len(said["notes"])),
            "dualcast-notes": _in_header(said["notes"]),
        }
        return Reply(200, _csv(frame), CSV, headers)
    table = pa.Table.from_pandas(frame, preserve_index=False, nthreads=1)
    table = table.replace_schema_metadata({key: _json(value) for key, value in said.items()})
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


def _json(value: Any) -> bytes:
    """Numbers keep every bit, and what is not finite becomes null."""
    return orjson.dumps(value, default=np.ndarray.tolist, option=orjson.OPT_SERIALIZE_NUMPY)


def _csv(frame: pd.DataFrame) -> bytes:
    write_csv(frame, sink := io.BytesIO())
    return sink.getvalue()


def _records(columns: Mapping[str, Any]) -> bytes:
    names, arrays, parts = list(columns), list(map(_plain, columns.values())), []
    for first in range(0, len(columns[names[0]]), _ROWS_AT_ONCE):
        cells = [column[first : first + _ROWS_AT_ONCE].tolist() for column in arrays]
        parts.append(orjson.dumps(list(map(dict, map(zip, repeat(names), zip(*cells, strict=True)))))[1:-1])
    return b"[%b]" % b",".join(parts)


def _plain(column: Any) -> np.ndarray:
    if column.dtype.kind != "M":
        return np.asarray(column)
    column = pd.DatetimeIndex(column)
    if len(column) <= MAX_HORIZON:
        return _few_stamps(instants(column).tobytes(), column.dtype)
    codes, distinct = column.factorize()
    return np.array(stamp_text(distinct), object)[codes]


@lru_cache(maxsize=64)
def _few_stamps(ticks: bytes, dtype: Any) -> np.ndarray:
    """Most requests ask for the same coming bars, whose text takes longer than all the numbers'."""
    return np.array(stamp_text(as_axis(np.frombuffer(ticks, dtype.base), getattr(dtype, "tz", None))), object)


def report_answer(forecast: Forecast, risk: Risk | None, inputs: Inputs, said: dict[str, Any]) -> Reply:
    """What was read, the first series' fans, the risk table, and both tables whole as CSV."""
    columns, horizon = forecast.columns(), forecast.horizon
    tracks = {track.item_id: track for track in map(inputs.panel.track, range(len(inputs.panel.ids)))}
    # Series that news moved, and then the largest positions, come first.
    weights = (
        dict(zip(risk.portfolio.rows.tolist(), risk.portfolio.weights, strict=True))
        if risk and risk.portfolio
        else {}
    )
    moved = {item_id for item_id, revision in forecast.revisions.items() if revision.moved}
    ids = forecast.item_ids
    order = sorted(range(len(ids)), key=lambda at: (ids[at] not in moved, -abs(weights.get(at, 0))))
    fans = []
    for at in order[:_MOST_FANS]:
        history, revision = forecast.histories[at], forecast.revisions.get(ids[at])
        quantiles = (
            {} if forecast.band is None else dict(zip(forecast.levels, forecast.quantiles[at].T, strict=True))
        )
        future = columns["timestamp"][at * horizon : (at + 1) * horizon]
        fan = _fan(history, future, forecast.median[at], quantiles)
        fan["read"] = _series_read(history, tracks[ids[at]])
        fan["events"] = event_bars(history, horizon)[1].nonzero()[0]
        fan["rise"] = None if forecast.rise is None else float(forecast.rise[at])
        fan["fast"] = revision.fast if revision and revision.moved else None
        fans.append(fan)

    read = {name: _account(reading) for name, reading in inputs.readings.items()}
    answer: dict[str, Any] = {**said, "read": read, "series": len(ids), "fans": fans}
    answer |= {"portfolio": None, "risk": []}
    answer["revisions"] = {
        item_id: said["revisions"][item_id] | {"summary": _change(revision)}
        for item_id, revision in forecast.revisions.items()
        if revision.shown
    }
    answer["csv"] = {"forecast": _csv(pd.DataFrame(columns)).decode()}
    if risk is not None:
        table = risk.to_frame()
        answer["csv"]["risk"] = _csv(table).decode()
        shown = [PORTFOLIO] * bool(risk.portfolio) + [ids[at] for at in order[:_MOST_IN_TABLE]]
        table = table.set_index("item_id").loc[shown].reset_index()
        answer["risk"] = orjson.Fragment(_records(dict(table.items())))
        if risk.portfolio and (own := risk.picture().fan):
            answer["portfolio"] = _fan(own.history, own.future, own.median, own.quantiles) | {
                "positions": len(weights),
                "kind": inputs.book and inputs.book.kind,
                "value": risk.portfolio.value,
                "basis": risk.portfolio.basis,
            }
    return Reply(200, _json(answer))


def _change(revision: Revision) -> str:
    if not revision.moved:
        return "left as it was"
    shift = revision.final[0] / revision.fast[0] - 1
    return f"next bar: median {shift:+.2%}, bands ×{revision.first_widening:.2f}"


def _fan(
    history: History, future: pd.Index, median: np.ndarray, quantiles: Mapping[float, Any]
) -> dict[str, Any]:
    past = slice(-max(2 * len(median), 48), None)
    return {
        "item_id": history.item_id,
        "past": {"timestamp": stamp_text(history.timestamps[past]), "close": history.close[past]},
        "timestamp": stamp_text(future),
        "median": median,
        "quantiles": [{"level": float(level), "prices": prices} for level, prices in quantiles.items()],
    }


def _series_read(history: History, track: Track) -> dict[str, Any]:
    read = {"prices": len(track.close), "first": track.when(0), "last": track.when(len(track.close) - 1)}
    if not isinstance(stamps := all_stamps(history), pd.DatetimeIndex):
        return read | {"bar": "1 step", "calendar": None}
    schedule = schedule_of(stamps, history.calendar, history.item_id)
    market = schedule.market and schedule.market.name + " (assumed)" * (not schedule.is_certain())
    return read | {"bar": schedule.bar, "calendar": market}


def _account(reading: Reading) -> dict[str, Any]:
    files = [
        {
            "name": file.label,
            "columns": {role: list(map(str, names)) for role, names in file.columns.items() if names},
            "dropped": [
                {"reason": reason, "rows": count, "first_row": file.first_row[reason]}
                for reason, count in file.dropped.items()
            ],
            "notes": file.notes,
        }
        for file in reading.files[:_MOST_FILES]
    ]
    return {
        "rows": len(reading.frame),
        "repeats": reading.repeats,
        "files": files,
        "more_files": len(reading.files) - len(files),
    }
