"""An axis of stamps as numbers and as text, for the readers and the calendars alike."""

from typing import Any

import numpy as np
import pandas as pd

DAY = np.timedelta64(1, "D")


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
