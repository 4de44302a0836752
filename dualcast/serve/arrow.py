"""Prices in an Arrow IPC body: a long table of item_id, timestamp and close, with any of the other fields."""

import struct
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dualcast.data.read.frames import FIELDS
from dualcast.data.read.options import MAX_ID_LENGTH, SizeError, listing
from dualcast.data.stamps import zones_named
from dualcast.errors import InputError

_FILE_MARK = b"ARROW1"
_LONGEST_STAMP = 64


def read_table(body: bytes, most: int) -> pa.Table:
    """A stream or a file. It may come to `most` bytes once decompressed."""
    is_file, content = body.startswith(_FILE_MARK), pa.py_buffer(body)
    try:
        messages = _listed(body) if is_file else pa.ipc.MessageReader.open_stream(content)
        if any(size > most for size in accumulate(map(_full_size, messages))):
            raise SizeError(
                f"the Arrow body holds more than the limit of {most / 2**20:g} MiB once decompressed"
            )
        options = pa.ipc.IpcReadOptions(use_threads=False)
        reader = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(content, options=options)
        _check_columns(reader.schema)
        table = reader.read_all()
        table.validate(full=True)
    except (pa.ArrowException, OSError, EOFError, struct.error, UnicodeError):
        raise InputError("the body is not a valid Arrow IPC stream or file") from None
    if not len(table):
        raise InputError("the Arrow table has no rows")
    return table


def _number(flat: bytes, form: str, at: int) -> int:
    return struct.unpack_from(form, flat, at)[0]


def _part(flat: bytes, table: int, slot: int) -> int:
    """Where a flatbuffer's table keeps a table or a vector; 0 if it has none."""
    layout = table - _number(flat, "<i", table)
    offset = _number(flat, "<H", layout + 4 + 2 * slot) if 4 + 2 * slot < _number(flat, "<H", layout) else 0
    return offset and table + offset + _number(flat, "<I", table + offset)


def _listed(body: bytes) -> Iterator[pa.ipc.Message]:
    """The dictionaries and batches that a file's footer lists, by File.fbs. Polars' files hold no stream."""
    end = len(body) - len(_FILE_MARK) - 4
    footer = body[end - _number(body, "<I", end) : end]
    for blocks in (_part(footer, _number(footer, "<I", 0), slot) for slot in (2, 3)):
        for at in range(_number(footer, "<I", blocks) if blocks else 0):
            yield pa.ipc.read_message(pa.py_buffer(body)[_number(footer, "<q", blocks + 4 + 24 * at) :])


def _full_size(message: pa.ipc.Message) -> int:
    """pyarrow tells a batch's size only by decompressing it, so this reads it from Message.fbs's layout."""
    if message.type == "schema":
        return message.metadata.size
    header = message.metadata.to_pybytes()
    number, part = partial(_number, header), partial(_part, header)
    batch = part(number("<I", 0), 2)
    batch = part(batch, 1) if message.type == "dictionary" else batch
    buffers, is_compressed, size = part(batch, 2), part(batch, 3), len(header)
    # The first writers named their codec among the message's own metadata.
    is_compressed = is_compressed or b"ARROW:experimental_compression" in header
    for at in range(number("<I", buffers) if buffers else 0):
        start, length = struct.unpack_from("<qq", header, buffers + 4 + 16 * at)
        size += max(
            length, struct.unpack_from("<q", message.body, start)[0] if is_compressed and length else 0
        )
    return size


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _check_columns(schema: pa.Schema) -> None:
    """These types take a byte or more a row, so that a small body cannot describe a huge table."""
    names, known = schema.names, ["item_id", "timestamp", "close", *FIELDS]
    if not {"item_id", "close"} <= {*names} <= {*known} or len({*names}) < len(names):
        raise InputError(
            f"an Arrow table needs the columns item_id and close, and may have timestamp, "
            f"{', '.join(FIELDS)}; this has {listing(names)}"
        )
    for name, kind in zip(names, schema.types, strict=True):
        if name == "item_id":
            kind = kind.value_type if pa.types.is_dictionary(kind) else kind
            fits, wanted = _is_text(kind) or pa.types.is_integer(kind), "text"
        elif name == "timestamp":
            dated = pa.types.is_timestamp(kind) or pa.types.is_date(kind)
            fits, wanted = dated or _is_text(kind) or pa.types.is_integer(kind), "dates, times or steps"
        else:
            fits, wanted = pa.types.is_floating(kind) or pa.types.is_integer(kind), "floats or integers"
        if not fits:
            raise InputError(f"the Arrow column {name} must hold {wanted}")


def series_in(table: pa.Table, check_count: Callable[[int], None]) -> list[tuple[str, Any, dict[str, Any]]]:
    """Each series' id, stamps and columns. Its rows may lie anywhere in the table."""
    if table["item_id"].null_count:
        raise InputError("some rows of the Arrow table have no item_id")
    positions: dict[str, int] = {}
    codes, dictionary, own = [], None, np.zeros(0, np.int32)
    for chunk in table["item_id"].chunks:
        if not isinstance(chunk, pa.DictionaryArray):
            chunk = _short(chunk, "an item_id", MAX_ID_LENGTH).dictionary_encode()
        if dictionary is None or not chunk.dictionary.equals(dictionary):
            dictionary = chunk.dictionary
            check_count(len(dictionary))
            ids = _short(dictionary, "an item_id", MAX_ID_LENGTH).fill_null("").to_pylist()
            own = np.array([positions.setdefault(item_id, len(positions)) for item_id in ids], np.int32)
            check_count(len(positions))
        codes.append(own[chunk.indices.to_numpy()])
    series = np.concatenate(codes)
    order = np.argsort(series, kind="stable")
    bounds = series[order].searchsorted(np.arange(len(positions) + 1)).tolist()
    columns = {
        name: table[name].cast(pa.float64(), safe=False).to_numpy()[order]
        for name in ("close", *FIELDS)
        if name in table.column_names
    }
    stamps = _stamps(table["timestamp"])[order] if "timestamp" in table.column_names else None
    return [
        (
            item_id,
            None if stamps is None else stamps[rows],
            {name: own[rows] for name, own in columns.items()},
        )
        for item_id, rows in zip(positions, map(slice, bounds, bounds[1:]), strict=True)
        if rows.stop > rows.start
    ]


def _short(values: pa.Array, what: str, longest: int) -> pa.Array:
    """As plain text. Views can repeat one long text in every row, so their lengths are looked at first."""
    if values.type == pa.string_view() and len(values):
        lengths = np.frombuffer(values.buffers()[1], np.int32, 4 * (values.offset + len(values)))[::4]
        most = lengths[values.offset :].max()
    else:
        most = pc.max(pc.binary_length(values)).as_py() if _is_text(values.type) and len(values) else 0
    if (most or 0) > 4 * longest:
        raise InputError(f"{what} is longer than the limit of {longest} characters")
    return values.cast(pa.large_string())


def _stamps(column: pa.ChunkedArray) -> pd.Index:
    kind = column.type
    if _is_text(kind):
        chunks = [_short(chunk, "a timestamp", _LONGEST_STAMP) for chunk in column.chunks]
        return pd.Index(pa.chunked_array(chunks, pa.large_string()).to_pandas())
    if pa.types.is_integer(kind):
        return pd.Index(column.to_numpy())
    moments = column.cast(pa.timestamp("us"), safe=False).to_numpy()
    # As in text, a date outside these years is no date.
    plausible = (moments >= np.datetime64("1700")) & (moments < np.datetime64("2200"))
    stamps = pd.DatetimeIndex(np.where(plausible, moments, np.datetime64("NaT", "us")))
    try:
        zone = getattr(kind, "tz", None)
    except UnicodeError:
        zone = "?"
    if not zone:
        return stamps
    if len(zones := zones_named(zone[:_LONGEST_STAMP])) != 1:
        raise InputError("the timestamps' zone is unknown; use a name like Asia/Tokyo, or UTC")
    return stamps.tz_localize("UTC").tz_convert(zones[0])
