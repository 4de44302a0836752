"""Prices as one frame of item_id, timestamp and close."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd


def read_prices(source: Any, **options: Any) -> pd.DataFrame:
    """Read a clean CSV or Parquet file, or a folder that holds prices.parquet."""
    path = Path(source)
    path = path / "prices.parquet" if path.is_dir() else path
    frame = (
        pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path, parse_dates=["timestamp"])
    )
    return as_prices(frame)


def as_prices(data: Any) -> pd.DataFrame:
    """The frame that `read_prices` gives, from a path, a Series, a DataFrame or an array."""
    if isinstance(data, str | Path):
        return read_prices(data)
    if not isinstance(data, pd.DataFrame):
        series = pd.Series(data)
        data = pd.DataFrame({"item_id": "series", "timestamp": series.index, "close": series.to_numpy()})
    frame = data[["item_id", "timestamp", "close"]].astype({"close": np.float64})
    return frame.sort_values(["item_id", "timestamp"], ignore_index=True)
