"""Stamps as numbers and as text, and time zones by name, for the readers and the calendars alike."""

import datetime
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pandas as pd

from dualcast.errors import InputError

DAY = np.timedelta64(1, "D")

# Hours ahead of UTC. A name that several zones share is listed under each.
_ABBREVIATIONS = {
    -10: "HST",
    -9: "AKST",
    -8: "PST AKDT",
    -7: "MST PDT",
    -6: "CST MDT",
    -5: "EST CDT COT",
    -4: "EDT AST",
    -3: "BRT ADT",
    0: "Z UT UTC GMT WET",
    1: "CET MEZ BST WEST IST",
    2: "CEST MESZ EET SAST IST",
    3: "EEST MSK МСК TRT IDT AST",
    4: "GST",
    5: "PKT",
    5.5: "IST",
    7: "ICT WIB",
    8: "CST HKT SGT MYT PHT AWST 北京时间",
    9: "JST KST",
    10: "AEST",
    11: "AEDT",
    12: "NZST",
    13: "NZDT",
}
_REGIONS = {
    "America/New_York": "ET EASTERN",
    "America/Chicago": "CT CENTRAL",
    "America/Denver": "MT MOUNTAIN",
    "America/Los_Angeles": "PT PACIFIC",
    "Australia/Sydney": "AET",
}


@dataclass(frozen=True)
class Stamps:
    wall: np.ndarray
    """What the clock read, as datetime64[us]. NaT where a cell is no date."""
    offset: np.ndarray
    """How far that clock was ahead of UTC; NaT where the file does not say."""
    zone: datetime.tzinfo | None = None
    """Where the file names one."""
    zone_names: pd.Categorical | None = None
    """As written beside each time, until `in_zones` turns them into offsets."""
    months: bool = False
    """Whether each stamp is the first day of a month that was named without a day."""
    notes: tuple[str, ...] = ()

    @property
    def at_midnight(self) -> np.ndarray:
        return self.wall == self.wall.astype("M8[D]")

    def take(self, rows: np.ndarray | slice) -> "Stamps":
        names = None if self.zone_names is None else self.zone_names[rows]
        return replace(self, wall=self.wall[rows], offset=self.offset[rows], zone_names=names)


def kind_of_stamps(dtype: Any) -> str:
    """In words. Stamps of different kinds cannot be put in one order."""
    if getattr(dtype, "tz", None):
        return "times in a zone"
    return "local dates or times" if dtype.kind == "M" else "steps"


def instants(stamps: pd.Index) -> np.ndarray:
    """An index's own array: steps, times with no zone, or moments in UTC."""
    return (
        stamps.asi8.view(f"M8[{stamps.unit}]") if isinstance(stamps, pd.DatetimeIndex) else stamps.to_numpy()
    )


def stamp_text(stamps: pd.Index) -> list[str | None]:
    """ISO 8601, with no time of day on plain dates."""
    if not isinstance(stamps, pd.DatetimeIndex):
        return [str(step) for step in stamps]
    dates = stamps.tz is None and stamps.dropna().is_normalized
    return [None if at is pd.NaT else at.date().isoformat() if dates else at.isoformat() for at in stamps]


def zone_name(stamps: pd.Index) -> str:
    """Such as "New York" or "UTC". Empty for stamps that have no zone."""
    name = str(getattr(stamps, "tz", None) or "")
    return name.rpartition("/")[2].removesuffix("')").replace("_", " ")


def usual_gap(values: np.ndarray) -> Any:
    """The commonest distance between neighbours, of at least two sorted and distinct values."""
    gaps, counts = np.unique(np.diff(values), return_counts=True)
    return gaps[counts.argmax()]


def localise_late(wall: np.ndarray, zone: Any) -> np.ndarray:
    """Clock readings as UTC. One that a change of the clocks repeats or skips takes the later meaning."""
    standard_time = np.zeros(len(wall), dtype=bool)
    local = pd.DatetimeIndex(wall).tz_localize(
        zone, ambiguous=standard_time, nonexistent=pd.Timedelta(hours=1)
    )
    return local.tz_convert(None).to_numpy()


@lru_cache(maxsize=1024)
def zones_named(name: str) -> list[datetime.tzinfo]:
    """What an offset, an abbreviation or an IANA name may mean, latest first. Empty if it is unknown."""
    if signed := re.fullmatch(r"(?:UTC|GMT)? ?([+-])(0?\d|1[0-4])(?::?([0-5]\d))?", name):
        return [
            datetime.timezone(
                int(f"{signed[1]}1") * datetime.timedelta(hours=int(signed[2]), minutes=int(signed[3] or 0))
            )
        ]
    if "/" in name:
        try:
            return [ZoneInfo(name)]
        except (ZoneInfoNotFoundError, ValueError, OSError):
            return []
    word = name.upper()
    return [
        *(
            datetime.timezone(datetime.timedelta(hours=hours))
            for hours, names in _ABBREVIATIONS.items()
            if word in names.split()
        ),
        *(ZoneInfo(region) for region, names in _REGIONS.items() if word in names.split()),
    ]


def in_zones(stamps: Stamps, timezone: str | None, series: np.ndarray | None = None) -> Stamps:
    """Turn zones' names into offsets. Where `timezone` settles a name, the offset is left for it to give.

    News in doubt takes its latest meaning, which is safe. For prices, which come with each row's `series`, no
    meaning is safe: a late bar lets in later news. They stay on the market's own clock.
    """
    if stamps.zone_names is None:
        return stamps
    names = [name for name in stamps.zone_names.remove_unused_categories().categories if name]
    offset, notes, zones = stamps.offset.copy(), list(stamps.notes), set()
    for name in names:
        rows = (stamps.zone_names == name) & np.isnat(offset) & ~np.isnat(stamps.wall)
        wall, meanings = stamps.wall[rows], zones_named(name)
        if name == "CST" and "CDT" in names:
            meanings = meanings[:1]
        if not rows.any() or (timezone and len(meanings) != 1 and _may_mean(timezone, meanings, wall[0])):
            continue
        if not meanings:
            raise InputError(f"{name[:40]!r} is not a known time zone; name the zone with --timezone")
        if len(meanings) > 1 and series is not None and timezone:
            raise InputError(f"{name} is not {timezone}'s time; name the zone that it means with --timezone")
        if len(meanings) > 1:
            taken = f"as {meanings[0]}, the latest" if series is None else "as the market's own time"
            notes.append(f"{name} names several zones, and was read {taken}; --timezone says which")
            if series is not None:
                continue
        offset[rows] = wall - localise(wall, meanings[0], None if series is None else series[rows])
        zones.add(meanings[0])
    return Stamps(
        stamps.wall, offset, zones.pop() if len(zones) == 1 else None, None, stamps.months, (*notes,)
    )


def localise(wall: np.ndarray, zone: Any, series: np.ndarray | None) -> np.ndarray:
    """Clock readings as UTC. Of an hour that the clocks repeat, a series' first pass is in summer time."""
    late = localise_late(wall, zone)
    if series is None:
        return late
    local = pd.DatetimeIndex(wall).tz_localize(zone, ambiguous=np.ones(len(wall), bool), nonexistent="NaT")
    if local.hasnans:
        raise InputError(f"{pd.Timestamp(wall[local.isna()][0])} never occurred in {zone}; check --timezone")
    early = local.tz_convert(None).to_numpy()
    twice = np.flatnonzero(early != late)
    passes = pd.DataFrame({"series": series[twice], "wall": wall[twice]})
    second = twice[passes.duplicated(keep="first" if wall[0] <= wall[-1] else "last")]
    return np.where(np.isin(np.arange(len(wall)), second), late, early)


def _may_mean(timezone: str, meanings: Sequence[datetime.tzinfo], wall: np.datetime64) -> bool:
    seasons = (pd.Timestamp(pd.Timestamp(wall).year, month, 15, 12, tz=timezone) for month in (1, 7))
    return not meanings or not {day.utcoffset() for day in seasons}.isdisjoint(
        zone.utcoffset(None) for zone in meanings
    )
