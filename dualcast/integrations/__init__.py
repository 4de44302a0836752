"""dualcast inside other libraries. Each module needs the extra of its own name."""

import os
from functools import lru_cache
from pathlib import Path
from typing import Any

import pandas as pd

from dualcast.display import named_reasons
from dualcast.errors import InputError
from dualcast.pipeline.base import Pipeline
from dualcast.pipeline.loading import load_model
from dualcast.results.forecast import Forecast


def forecast_columns(
    prices: pd.DataFrame,
    horizon: int,
    model: str | os.PathLike[str] | None,
    device: str | None,
    **settings: Any,
) -> tuple[Forecast, list[int]]:
    """A forecast of every column, and each column's row in it. An index that holds no dates is not read."""
    names = [str(name) for name in prices.columns]
    names = names if len(set(names)) == len(names) else [f"{name} ({at})" for at, name in enumerate(names)]
    index = prices.index.to_timestamp() if isinstance(prices.index, pd.PeriodIndex) else prices.index
    stamps = index if isinstance(index, pd.DatetimeIndex) else pd.RangeIndex(len(index))
    wide = pd.DataFrame(prices.to_numpy(float), stamps.rename("timestamp"), pd.Index(names, name="item_id"))
    long = wide.stack().dropna().rename("close").reset_index()
    files = () if model is None else Path(model).expanduser().glob("*.json")
    source = None if model is None else os.fspath(model)
    loaded = _loaded(source, device, max((file.stat().st_mtime_ns for file in files), default=0))
    forecast = loaded.forecast(long, horizon, progress=False, **settings)
    rows = {item_id: row for row, item_id in enumerate(forecast.item_ids)}
    if lacking := {
        name: forecast.failures.get(name, "it has no prices") for name in names if name not in rows
    }:
        raise InputError(f"every column needs a forecast, and these have none: {named_reasons(lacking)}")
    return forecast, [rows[name] for name in names]


@lru_cache(maxsize=2)
def _loaded(model: str | None, device: str | None, saved_at: int) -> Pipeline:
    """Estimators are cloned and pickled for every fold, so they hold a model's name and not the model."""
    return load_model(model, device=device)
