"""Exchanges' sessions and hours, from exchange-calendars, and which exchange a series trades on.

That library takes up to seconds to work out a calendar, so its answers are kept on disk.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, tzinfo
from functools import cache, lru_cache
from importlib import metadata
from typing import Any, NamedTuple
from zipfile import BadZipFile
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from dualcast.data.stamps import DAY
from dualcast.errors import BackendError, InputError
from dualcast.files import atomic_path, cache_folder

LIKELY = (
    *("XNYS", "XSHG", "XLON", "XHKG", "XTKS", "XETR", "XPAR", "XTSE", "XBOM", "XASX", "XSWX", "XTAI"),
    *("BVMF", "XSTO", "XSES", "XJSE", "XMEX", "XSAU", "XKRX"),
)
"""Tried in this order when nothing names the market."""

_SUFFIXES = {
    "XNYS": "US", "XSHG": "SS SH SZ BJ XSHG XSHE", "XLON": "L UK", "XHKG": "HK", "XTKS": "T JP", "XETR": "DE",
    "XFRA": "F", "XPAR": "PA", "XAMS": "AS", "XBRU": "BR", "XLIS": "LS", "XMIL": "MI", "XMAD": "MC",
    "XSWX": "SW", "XWBO": "VI", "XSTO": "ST", "XOSL": "OL", "XCSE": "CO", "XHEL": "HE", "XWAR": "WA",
    "XIST": "IS", "XTSE": "TO", "BVMF": "SA", "XMEX": "MX", "XBOM": "NS BO", "XASX": "AX", "XNZE": "NZ",
    "XTAI": "TW", "XKRX": "KS KQ", "XSES": "SI", "XIDX": "JK", "XBKK": "BK", "XKLS": "KL", "XJSE": "JO",
    "XTAE": "TA", "XSAU": "SR",
}  # fmt: skip
_BY_SUFFIX = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_COIN = re.compile(r"CRYPTO|^(BTC|ETH)|USD[TC]$|-USD$")
_COMPLETE_BEFORE = 2025
"""Every version of exchange-calendars that is admitted has all the holidays before this year."""
_FIRST_YEAR, _FIRST_DAY, _CENTURY_DAYS = 1950, date(1950, 1, 1).toordinal(), 36525
"""Calendars are worked out a century at a time, which takes the library no longer than a year."""
_SLACK = 30  # Days by which centuries drift from that length.
_NO_BREAK = np.iinfo(np.int16).min


class Market(NamedTuple):
    """Days are datetime64[D]. Beyond the years that its calendar knows, it keeps its usual week and hours."""

    name: str

    @property
    def zone(self) -> tzinfo:
        return ZoneInfo(_directory()[self.name].zone)

    @property
    def usual_hours(self) -> tuple[np.timedelta64, np.timedelta64]:
        """The earliest open and the latest close in its history, from a session's local midnight."""
        opens, closes = _century(self.name, 0)["usual_hours"]
        return opens, closes

    def knows(self, year: int) -> bool:
        """Whether the calendar has a year's holidays. Where they are announced yearly, few or none show."""
        return _knows(self.name, year)

    def sessions(self, first: np.datetime64, last: np.datetime64) -> np.ndarray:
        days = self._table("sessions", first, last)
        return days[days.searchsorted(first) : days.searchsorted(last, side="right")]

    def sudden_closures(self) -> np.ndarray:
        """The closed days that may have come without notice, in order."""
        return _century(self.name, 0)["sudden"]

    def hours(self, sessions: np.ndarray) -> np.ndarray:
        """[session, 4]: open, start and end of any break (else NaT) and close, from local midnight."""
        span = sessions.min(), sessions.max()
        minutes = self._table("minutes", *span)[self._table("sessions", *span).searchsorted(sessions)]
        return np.where(minutes == _NO_BREAK, np.timedelta64("NaT", "us"), minutes.astype("m8[m]"))

    def latest_sessions(self, days: np.ndarray) -> np.ndarray:
        """Each day's session, or the last before it."""
        sessions = self.sessions(days.min() - np.timedelta64(60, "D"), days.max())
        return sessions[np.maximum(sessions.searchsorted(days, side="right") - 1, 0)]

    def opens(self, sessions: np.ndarray) -> pd.DatetimeIndex:
        wall = pd.DatetimeIndex(sessions + self.hours(sessions)[:, 0])
        return wall.tz_localize(self.zone, ambiguous=True, nonexistent="shift_backward")

    def closes(self, days: np.ndarray) -> pd.DatetimeIndex:
        latest = self.latest_sessions(days)
        wall = pd.DatetimeIndex(latest + self.hours(latest)[:, 3])
        return wall.tz_localize(self.zone, ambiguous=True, nonexistent="shift_backward")

    def _table(self, column: str, first: np.datetime64, last: np.datetime64) -> np.ndarray:
        """Of every session in the centuries that hold these days, and so perhaps one more."""
        start, stop = (day.astype("M8[D]").item().toordinal() - _FIRST_DAY for day in (first, last))
        centuries = range((start - _SLACK) // _CENTURY_DAYS, (stop + _SLACK) // _CENTURY_DAYS + 1)
        parts = [_century(self.name, number)[column] for number in centuries or [0]]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def market_named(name: str) -> Market:
    if not _directory():
        raise BackendError("a calendar needs the package exchange-calendars")
    for code, about in _directory().items():
        if str(name).upper() in about.spellings:
            return Market(code)
    raise InputError(f"unknown calendar {name!r}; use a market's code, such as XNYS or XSHG, or 24/5 or 24/7")


@lru_cache(maxsize=2**14)
def hinted_market(item_id: str) -> str | None:
    """The market that an id like 600519.SH or BTC-USD suggests."""
    _, dot, suffix = item_id.upper().rpartition(".")
    return _BY_SUFFIX.get(suffix) if dot else "24/7" if _COIN.search(suffix) else None


def candidates(hint: str | None, zone: tzinfo | None) -> Iterator[tuple[Market, bool]]:
    """Markets to try, likeliest first, and whether the series' id or time zone points to each."""
    calendars = _directory()
    in_zone = [] if zone is None or str(zone) == "UTC" else _in_zone(str(zone))[:1]
    for name in dict.fromkeys([hint, *in_zone, *LIKELY]):
        if name is not None and name in calendars:
            yield Market(name), name == hint or name in in_zone


def _in_zone(zone: str) -> list[str]:
    listed = _directory()
    return [name for name in (*LIKELY, *_SUFFIXES) if name in listed and listed[name].zone == zone]


@cache
def _knows(name: str, year: int) -> bool:
    about = _century(name, 0)

    def holidays(year: int) -> int:
        first, stop = np.datetime64(f"{year}-01-01"), np.datetime64(f"{year + 1}-01-01")
        return int(np.busday_count(first, stop, str(about["week"]))) - len(
            Market(name).sessions(first, stop - DAY)
        )

    if year > about["last_year"]:
        return False
    if year < _COMPLETE_BEFORE:
        return True
    usual = np.median([holidays(earlier) for earlier in range(_COMPLETE_BEFORE - 5, _COMPLETE_BEFORE)])
    return bool(usual < 10 or holidays(year) > usual / 2)


@cache
def _version() -> str | None:
    try:
        return metadata.version("exchange_calendars")
    except metadata.PackageNotFoundError:
        return None


def _remembered(name: str, work_out: Callable[[], dict[str, Any]]) -> dict[str, np.ndarray]:
    """If the cache cannot be read or written, the answer only takes longer. A zip checks its own bytes."""
    file = cache_folder() / f"calendars-{_version()}" / f"{name.replace('/', '-')}.npz"
    with suppress(OSError, ValueError, EOFError, BadZipFile), file.open("rb") as stored:
        return dict(np.lib.npyio.NpzFile(stored))
    answer: dict[str, Any] = {key: np.asarray(values) for key, values in work_out().items()}
    with suppress(InputError), atomic_path(file) as scratch:
        np.savez(scratch, **answer)
    return answer


class _Listing(NamedTuple):
    zone: str
    spellings: list[str]


@cache
def _directory() -> dict[str, _Listing]:
    lines = [] if _version() is None else _remembered("directory", _library_directory)["lines"].tolist()
    return {code: _Listing(zone, names) for code, zone, *names in (line.split("\t") for line in lines)}


@cache
def _century(name: str, number: int) -> dict[str, np.ndarray]:
    year = _FIRST_YEAR + 100 * number
    return _remembered(f"{name}-{year}", lambda: _library_century(name, year))


@cache
def _calendars() -> dict[str, Any]:
    from exchange_calendars import ExchangeCalendar, calendar_utils

    classes: list[Any] = [value for value in vars(calendar_utils).values() if isinstance(value, type)]
    return {
        cls.name: cls for cls in classes if issubclass(cls, ExchangeCalendar) and isinstance(cls.name, str)
    }


def _library_directory() -> dict[str, Any]:
    from exchange_calendars import names_to_aliases

    aliases = names_to_aliases()
    lines = (
        [name, str(kind.tz), *map(str.upper, (name, *aliases.get(name, ())))]
        for name, kind in _calendars().items()
    )
    return {"lines": list(map("\t".join, lines))}


def _library_century(name: str, year: int) -> dict[str, Any]:
    kind, days = _calendars()[name], np.arange(f"{year:04}", f"{year + 100:04}", dtype="M8[D]")
    earliest: Any
    latest: Any
    earliest, latest = (
        np.datetime64(bound or edge, "D")
        for bound, edge in ((kind.bound_min(), "1700-01-01"), (kind.bound_max(), "2249-12-31"))
    )
    # A century that the calendar does not reach takes the hours of the nearest year that it does.
    first, last = (
        np.clip(days[0], earliest, latest - 365 * DAY),
        np.clip(days[-1], earliest + 365 * DAY, latest),
    )
    calendar = kind(start=str(first), end=str(last))
    listed = calendar.sessions.to_numpy("M8[D]")
    times = (calendar.schedule[column].dt for column in ("open", "break_start", "break_end", "close"))
    walls = np.column_stack([own.tz_convert(calendar.tz).dt.tz_localize(None) for own in times])
    offsets = (walls - listed[:, None]).astype("m8[m]")
    minutes = np.where(np.isnat(offsets), _NO_BREAK, offsets.view(np.int64)).astype(np.int16)

    special = np.unique([np.datetime64(pd.Timestamp(day).date()) for day in calendar.adhoc_holidays])
    special = special.astype("M8[D]")
    known = (first <= days) & (days <= last)
    sessions = days[np.where(known, np.isin(days, listed), np.is_busday(days, calendar.weekmask, special))]
    found = pd.Index(listed).get_indexer(pd.Index(sessions))
    opens = min(1440 * calendar.open_offset + 60 * at.hour + at.minute for _, at in calendar.open_times)
    closes = max(1440 * calendar.close_offset + 60 * at.hour + at.minute for _, at in calendar.close_times)
    return {
        "sessions": sessions,
        "minutes": np.where(found[:, None] >= 0, minutes[found], np.sort(minutes[-21:], 0)[10]),
        "usual_hours": np.array([opens, closes], "m8[m]"),
        "sudden": _sudden(calendar, special),
        "week": calendar.weekmask,
        "last_year": latest.item().year,
    }


def _sudden(calendar: Any, special: np.ndarray) -> np.ndarray:
    """The closures that no rule gives. Asia's lunar holidays are among them, but outlast storms.

    A calendar with no rules at all lists only announced holidays.
    """
    if calendar.regular_holidays is None or not calendar.regular_holidays.rules:
        return special[:0]
    if not str(calendar.tz).startswith("Asia"):
        return special
    runs = np.split(special, np.flatnonzero(np.diff(special) > 3 * DAY) + 1)
    return np.concatenate([special[:0], *(run for run in runs if len(run) <= 2)])
