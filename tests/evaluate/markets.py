"""Simulated prices and small forecasters for the backtest's tests."""

import numpy as np
import pandas as pd

from dualcast.data import market_named
from dualcast.evaluate.baselines import NoChange


def frame(returns, stamps=None, names=None):
    """Long prices from log returns, [series, bar]."""
    series, bars = returns.shape
    stamps = pd.bdate_range("2020-01-01", periods=bars) if stamps is None else stamps
    names = names or [f"S{number:03}" for number in range(series)]
    close = 100 * np.exp(returns.cumsum(axis=1))
    parts = [
        pd.DataFrame({"item_id": name, "timestamp": stamps, "close": row})
        for name, row in zip(names, close, strict=True)
    ]
    return pd.concat(parts, ignore_index=True)


def walks(series=6, bars=300, seed=0, **layout):
    noise = np.random.default_rng(seed).normal(0, 0.01, (series + 1, bars))
    return frame(noise[:1] + noise[1:], **layout)


class Spy(NoChange):
    """Keeps every batch that it is shown. It raises KeyboardInterrupt once it has served `patience`."""

    name = "spy"

    def __init__(self, factor=1.0, patience=None, **attributes):
        self.batches, self.factor, self.patience = [], factor, patience
        vars(self).update(attributes)

    def predict(self, histories, horizon, quantiles):
        if len(self.batches) == self.patience:
            raise KeyboardInterrupt
        self.batches.append(histories)
        return self.factor * super().predict(histories, horizon, quantiles)

    @property
    def seen(self):
        return [history for batch in self.batches for history in batch]


def sessions(series=4, days=120, seed=0, opening=5.0):
    """Half-hour bars in New York, stamped in UTC, whose first of each day moves `opening` times as far."""
    dates = market_named("XNYS").sessions(np.datetime64("2022-01-03"), np.datetime64("2022-11-18"))[-days:]
    times = pd.timedelta_range("10:00:00", "16:00:00", freq="30min").to_numpy()
    stamps = pd.DatetimeIndex((dates[:, None] + times).ravel()).tz_localize("America/New_York")
    noise = np.random.default_rng(seed).normal(0, 0.002, (series, days, len(times)))
    noise[..., 0] *= opening
    return frame(noise.reshape(series, -1), stamps.tz_convert("UTC"))
