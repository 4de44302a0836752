"""Timestamps from the ways in which files spell them."""

import pandas as pd


def stamp_text(stamps: pd.Index) -> list[str | None]:
    """ISO 8601, with no time of day on plain dates."""
    dates = stamps.tz is None and (stamps == stamps.normalize()).all()
    return [None if s is pd.NaT else s.date().isoformat() if dates else s.isoformat() for s in stamps]
