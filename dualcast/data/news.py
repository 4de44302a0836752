"""News as one frame of item_id, timestamp, text and clock."""

from pathlib import Path
from typing import Any

import pandas as pd


def read_news(source: Any, **options: Any) -> pd.DataFrame:
    """Read a clean CSV or Parquet file, or a folder that holds news.parquet."""
    path = Path(source)
    path = path / "news.parquet" if path.is_dir() else path
    frame = (
        pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path, parse_dates=["timestamp"])
    )
    return as_news(frame)


def as_news(data: Any) -> pd.DataFrame:
    """The frame that `read_news` gives, from a path or a DataFrame."""
    if isinstance(data, str | Path):
        return read_news(data)
    if "clock" in data:
        return data
    if data["timestamp"].dt.tz is not None:
        return data.assign(clock="exact")
    return data.assign(timestamp=data["timestamp"].dt.tz_localize("UTC"), clock="date")
