"""Simulated prices for the suites that start from a table."""

import numpy as np
import pandas as pd

from dualcast.train.simulate import simulate


def daily_prices(count: int, length: int) -> pd.DataFrame:
    """A column for each series. The last 390 days are ones that no bundled model has seen."""
    random, days = np.random.default_rng(0), pd.bdate_range(end="2025-12-31", periods=length, name="date")
    returns = {f"S{number:05}": 0.017 * simulate(random, length, "jumps") for number in range(count)}
    return 100 * np.exp(pd.DataFrame(returns, days).cumsum())
