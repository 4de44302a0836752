"""What a reader chose in a file, and what it left out."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from dualcast.data.read.cells import as_text, matches
from dualcast.data.read.columns import listing
from dualcast.display import terminal_text

log = logging.getLogger("dualcast")


@dataclass
class FileReport:
    label: str
    columns: dict[str, list[str]] = field(default_factory=dict)
    """By role: time, id, price or text."""
    dropped: Counter[str] = field(default_factory=Counter)
    first_row: dict[str, int] = field(default_factory=dict)
    """For each reason in `dropped`."""
    notes: list[str] = field(default_factory=list)

    def drop(self, reason: str, rows: pd.Index, where: np.ndarray) -> None:
        if where.any():
            self.dropped[reason] += int(where.sum())
            self.first_row.setdefault(reason, int(rows[where.argmax()]))


@dataclass(frozen=True)
class Reading:
    """A frame, with the account of how it was read."""

    frame: pd.DataFrame
    files: Sequence[FileReport]
    repeats: int = 0
    """Rows left out because another has the same series and time."""
    empty_series: Sequence[str] = ()
    """Series that are named but have no price."""
    news_files: Sequence[str] = ()
    """Those passed over in a folder of prices."""

    def log(self) -> None:
        dropped = sum((file.dropped for file in self.files), Counter({"repeated": self.repeats}))
        if dropped:
            counts = ", ".join(f"{count:,} ({reason})" for reason, count in dropped.items())
            log.info("rows left out: %s; `dualcast inspect` shows where", counts)
        for note in dict.fromkeys(note for file in self.files for note in file.notes):
            log.info(terminal_text(note, 300))

    def warn_of_empty_series(self) -> None:
        if self.empty_series:
            log.warning("no prices for %s", listing(self.empty_series))


def dated_rows(cells: pd.DataFrame, stamps: pd.Series, report: FileReport) -> np.ndarray:
    """False for empty rows, and those with no digit in their stamp: totals, notes, repeated headers."""
    if stamps.dtype.kind in "Miuf":
        dated = stamps.notna().to_numpy()
    else:
        dated = matches(as_text(stamps), r"(?s).*\d.*")
    if not dated.all():
        rest = cells[~dated]
        filled = (rest.notna() & (rest.astype("string") != "")).any(axis=1).to_numpy(dtype=bool)
        report.drop("no date", rest.index, filled)
    return dated
