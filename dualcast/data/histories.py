"""What a forecaster may see of each series at an origin."""

from typing import Any

import pandas as pd

from dualcast.data.clock import NewsIndex, known_news
from dualcast.data.schedule import known_at
from dualcast.forecaster import History
from dualcast.grammar import MIN_PRICES


def histories_at(
    prices: pd.DataFrame, origin: Any, context: int, *, news: Any = None, calendar: str | None = None
) -> tuple[list[History], dict[str, str]]:
    """Each series' last `context` prices known at the origin, and why the other series have none."""
    index = None if news is None else NewsIndex(news)
    histories, failures = [], {}
    for item_id, rows in prices.groupby("item_id"):
        rows = (rows if origin is None else rows[rows["timestamp"] <= origin]).tail(context)
        stamps, close = pd.Index(rows["timestamp"]), rows["close"].to_numpy()
        if len(close) < MIN_PRICES or (close <= 0).any():
            failures[item_id] = f"needs {MIN_PRICES} positive prices"
            continue
        items = None if index is None else known_news(index, item_id, known_at(stamps, calendar, item_id)[-1])
        histories.append(History(item_id, close, stamps, items))
    return histories, failures
