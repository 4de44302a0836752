"""The choices that a user can make for the readers, and the limits on what they take."""

from dataclasses import dataclass
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from dualcast.errors import InputError

MAX_BYTES = 2 * 2**30
"""Of one file, after decompression."""
MAX_ROWS = 50_000_000
MAX_CELLS = 500_000_000
MAX_SERIES = 100_000
MAX_ID_LENGTH = 200
MAX_TEXT_LENGTH = 200_000


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"it holds more than the limit of {MAX_BYTES / 2**30:g} GiB; split it into several files"
        )


def check_shape(rows: int, columns: int) -> None:
    """A small file can describe a huge table, so its shape is checked before the table is built."""
    for count, limit, things in (
        (rows, MAX_ROWS, "rows"),
        (columns - 1, MAX_SERIES, "series"),
        (rows * columns, MAX_CELLS, "cells"),
    ):
        if count > limit:
            raise InputError(f"it has {count:,} {things}; the limit is {limit:,}")


_CHOICES = {
    "date_order": ("dmy", "mdy", "ymd"),
    "decimal": (".", ","),
    "stamped": ("start", "end"),
    "duplicates": ("first", "last"),
}


@dataclass(frozen=True)
class ReadOptions:
    """Each overrides a choice that the readers otherwise make from the file. See docs/inputs.md."""

    time_column: str | None = None
    price_column: str | None = None
    text_column: str | None = None
    id_column: str | None = None
    wide: bool = False
    date_order: str | None = None
    timezone: str | None = None
    stamped: str | None = None
    duplicates: str | None = None
    decimal: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise InputError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        if self.delimiter is not None and not (len(self.delimiter) == 1 and self.delimiter.isascii()):
            raise InputError(f"the delimiter must be one ASCII character, not {self.delimiter!r}")
        try:
            ZoneInfo(self.timezone or "UTC")
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise InputError(f"unknown time zone {self.timezone!r}; use a name like Asia/Tokyo") from None
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"unknown encoding {self.encoding!r}") from None
