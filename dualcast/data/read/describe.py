"""An account, for a terminal, of what was read."""

from collections import Counter
from collections.abc import Sequence

import pandas as pd

from dualcast.data.calendar.schedule import schedule_of
from dualcast.data.checks import faults_of
from dualcast.data.histories import tracks_of
from dualcast.data.read.frames import runs
from dualcast.data.read.options import Reading, listing
from dualcast.data.stamps import stamp_text
from dualcast.display import terminal_table, terminal_text

_CLOCKS = {"exact": "with a time and a zone", "local": "with a time but no zone", "date": "with only a date"}


def describe_prices(reading: Reading, calendar: str | None, most: int | None) -> str:
    """`most` limits the lists of files and series. Faults are all listed."""
    frame = reading.frame
    stamps, close = pd.Index(frame["timestamp"]), frame["close"].to_numpy()
    ids, bounds = runs(frame)
    rows: list[Sequence[object]] = [["series", "prices", "first", "last", "last close", "bar", "calendar"]]
    faults = [f"{terminal_text(item_id)}: it has no prices" for item_id in reading.empty_series]
    for item_id, start, stop in zip(ids, bounds[:-1], bounds[1:], strict=True):
        own, prices = stamps[start:stop], close[start:stop]
        if most is None or len(rows) <= most:
            span, rhythm = stamp_text(own[[0, -1]]), _rhythm(own, calendar, item_id)
            rows.append([terminal_text(item_id, 30), f"{len(own):,}", *span, f"{prices[-1]:.8g}", *rhythm])
    for track in tracks_of(frame):
        faults += [f"{terminal_text(track.item_id)}: {fault}" for fault in faults_of(track)]
    lines = [
        *_files(reading, most),
        f"time zone: {_zone(stamps)}",
        f"{len(frame):,} prices in {len(ids):,} series",
        "",
    ]
    lines += terminal_table(rows) + _more(len(ids), most, "series")
    if faults:
        lines += ["", "These matter only if they lie in the history that a forecast uses:", *faults]
    return "\n".join(lines)


def describe_news(reading: Reading, most: int | None) -> str:
    frame = reading.frame
    lines = [*_files(reading, most), f"{len(frame):,} items of news"]
    if len(frame):
        first, last = stamp_text(pd.Index(frame["timestamp"].iloc[[0, -1]]))
        clocks = Counter(frame["clock"])
        lines += [
            f"from {first} to {last}",
            *(f"{count:,} {_CLOCKS[clock]}" for clock, count in clocks.items()),
        ]
        counts = frame["item_id"].fillna("(every series)").value_counts()
        rows = [[terminal_text(item_id, 30), f"{count:,}"] for item_id, count in counts.iloc[:most].items()]
        lines += ["", *terminal_table([["series", "items"], *rows]), *_more(len(counts), most, "series")]
    return "\n".join(lines)


def _files(reading: Reading, most: int | None) -> list[str]:
    lines = []
    for file in reading.files[:most]:
        lines.append(terminal_text(file.label, 200))
        lines += [f"  {role}: {listing(names)}" for role, names in file.columns.items() if names]
        lines += [
            f"  dropped, {why}: {count:,} (first at row {file.first_row[why]})"
            for why, count in file.dropped.items()
        ]
        lines += [f"  {note}" for note in file.notes]
    lines += _more(len(reading.files), most, "files")
    return [*lines, f"dropped, repeated: {reading.repeats:,}"] if reading.repeats else lines


def _more(count: int, most: int | None, things: str) -> list[str]:
    return (
        [] if most is None or count <= most else [f"... and {count - most:,} more {things}; --all lists them"]
    )


def _rhythm(stamps: pd.Index, calendar: str | None, item_id: str) -> tuple[str, str]:
    if not isinstance(stamps, pd.DatetimeIndex):
        return "1 step", "none"
    schedule = schedule_of(stamps, calendar, item_id)
    if schedule.market is None:
        return schedule.bar, "own pattern"
    doubt = "" if schedule.is_certain() else ", assumed"
    return schedule.bar, f"{schedule.market.name} ({schedule.market.zone}{doubt})"


def _zone(stamps: pd.Index) -> str:
    if not isinstance(stamps, pd.DatetimeIndex):
        return "none; bars are numbered"
    if stamps.tz:
        return str(stamps.tz)
    return "none; plain dates" if stamps.is_normalized else "none stated; times are taken as the market's own"
