"""Simulated prices and small forecasters for the backtest's tests."""

import numpy as np
import pandas as pd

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
