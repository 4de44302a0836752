"""What a sequence of target weights earns, with delays, halts, delistings and costs."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Ledger:
    equity: np.ndarray
    """The value of one unit invested, [bar, strategy]."""
    traded: np.ndarray
    """The value bought and sold as a share of equity, [bar, strategy]."""


def trade(
    prices: np.ndarray, orders: dict[int, np.ndarray], cost: float, interest: float, ended: np.ndarray
) -> Ledger:
    """Run several strategies at once.

    `prices` is [bar, series], NaN where a series has no bar. `orders` maps the bar of a decision to target
    weights, [strategy, series]; it binds the series that have a price on that bar, and each is filled at
    that series' next price. Series marked in `ended` are closed at their last price. `cost` is a share of
    the value traded, and `interest` is what cash earns in a bar.
    """
    fills = _fills(prices, orders, ended)
    marks = pd.DataFrame(prices).ffill().fillna(0).to_numpy()
    strategies = len(next(iter(orders.values())))
    equity, traded = np.zeros((2, len(prices), strategies))
    cash, units = np.ones(strategies), np.zeros((strategies, prices.shape[1]))

    since = 0
    for bar in sorted({*fills, len(prices) - 1}):
        growth = (1 + interest) ** np.arange(bar + 1 - since)[:, None]
        equity[since : bar + 1] = growth * cash + marks[since : bar + 1] @ units.T
        cash, since = cash * growth[-1], bar
        if bar not in fills:
            continue
        series, weights = list(fills[bar]), np.stack(list(fills[bar].values()), axis=1)
        worth, held = np.maximum(equity[bar], 0), units * marks[bar]
        # Money tied up in series that cannot trade now is not spent twice.
        free = np.maximum(worth - np.abs(np.delete(held, series, axis=1)).sum(axis=1), 0)
        gross = np.abs(weights).sum(axis=1)
        target = weights * np.minimum(worth, free / np.where(gross > 0, gross, 1))[:, None]
        change = target - held[:, series]
        volume = np.abs(change).sum(axis=1)
        units[:, series] = target / marks[bar, series]
        cash -= change.sum(axis=1) + cost * volume
        equity[bar] -= cost * volume
        traded[bar] = volume / np.where(worth > 0, worth, np.inf)

    ruined = np.minimum.accumulate(equity) <= 0
    return Ledger(np.where(ruined, 0, equity), np.where(ruined, 0, traded))


def _fills(
    prices: np.ndarray, orders: dict[int, np.ndarray], ended: np.ndarray
) -> dict[int, dict[int, np.ndarray]]:
    """Each strategy's target weight, by the bar on which it is filled and then by series."""
    fills: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
    closed = np.zeros(len(next(iter(orders.values()))))
    for series, column in enumerate(prices.T):
        quoted = np.flatnonzero(~np.isnan(column))
        for index in np.flatnonzero(np.isin(quoted[:-1], list(orders))):
            fills[quoted[index + 1]][series] = orders[quoted[index]][:, series]
        if ended[series] and len(quoted):
            fills[quoted[-1]][series] = closed
    return fills
