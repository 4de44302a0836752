"""Portfolios from the forecasts, and what they earn with delays, halts, delistings and costs."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from dualcast.evaluate import scores
from dualcast.evaluate.inference import compare
from dualcast.evaluate.panel import Settings
from dualcast.evaluate.timing import ExecutionPrices
from dualcast.evaluate.windows import Windows

EQUAL_WEIGHT = ("", "equal weight")


@dataclass(frozen=True)
class Ledger:
    equity: np.ndarray
    """The value of one unit invested, [bar, strategy]."""
    traded: np.ndarray
    """The value bought and sold as a share of equity, [bar, strategy]."""


def trade(
    prices: np.ndarray,
    orders: dict[int, np.ndarray],
    cost: float,
    interest: float,
    ended: np.ndarray,
    earliest: Mapping[int, np.ndarray] | None = None,
) -> Ledger:
    """Run several strategies at once.

    `prices` is [bar, series], NaN where a series has no bar. `orders` maps the bar of a decision to target
    weights, [strategy, series]; it binds the series that have a price on that bar, and each is filled at
    that series' next price. Series marked in `ended` are closed at their last price. `cost` is a share of
    the value traded, and `interest` is what cash earns in a bar. `earliest` gives, for each order, the first
    bar on which each series may be filled.
    """
    fills = _fills(prices, orders, ended, earliest)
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
    prices: np.ndarray,
    orders: dict[int, np.ndarray],
    ended: np.ndarray,
    earliest: Mapping[int, np.ndarray] | None,
) -> dict[int, dict[int, np.ndarray]]:
    """Each strategy's target weight, by the bar on which it is filled and then by series."""
    fills: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
    closed = np.zeros(len(next(iter(orders.values()))))
    for series, column in enumerate(prices.T):
        quoted = np.flatnonzero(~np.isnan(column))
        for index in np.flatnonzero(np.isin(quoted[:-1], list(orders))):
            bar = quoted[index]
            at = index + 1 if earliest is None else quoted.searchsorted(earliest[bar][series])
            if at < len(quoted):
                fills[quoted[at]][series] = orders[bar][:, series]
        if ended[series] and len(quoted):
            fills[quoted[-1]][series] = closed
    return fills


def _trade_on(
    tape: ExecutionPrices,
    numbers: np.ndarray,
    first: int,
    closes: np.ndarray,
    orders: dict[int, np.ndarray],
    cost: float,
    interest: float,
    ended: np.ndarray,
) -> Ledger:
    """`trade`, with a row for the opens before each close but the first, the market's bar `first`."""
    prices = np.full((2 * len(closes) - 1, len(numbers)), np.nan)
    prices[::2] = closes
    earliest = {2 * bar: np.full(len(numbers), len(prices)) for bar in orders}
    for column, number in enumerate(numbers):
        bars = tape.market.series[number].bars - first
        inside = (bars > 0) & (bars < len(closes))
        prices[2 * bars[inside] - 1, column] = tape.opens(number)[inside]
        for position in np.flatnonzero(np.isin(bars, list(orders))).tolist():
            slot, quote = tape.first(number, position, first + bars[position])
            if not np.isnan(quote):
                earliest[2 * bars[position]][column] = 2 * bars[slot // 2] - 1 + slot % 2
    halves = {2 * bar: weights for bar, weights in orders.items()}
    ledger = trade(prices, halves, cost, (1 + interest) ** 0.5 - 1, ended, earliest)
    traded = ledger.traded[::2].copy()
    traded[1:] += ledger.traded[1::2]
    return Ledger(ledger.equity[::2], traded)


def long_positive(predicted: np.ndarray) -> np.ndarray:
    """Equal weights on the series forecast to rise; all cash if there are none."""
    return (predicted > 0) / max(int((predicted > 0).sum()), 1)


def long_short(predicted: np.ndarray) -> np.ndarray:
    """Weights in proportion to centred rank: half of equity long, half short."""
    ranks = pd.Series(predicted).rank().to_numpy() - (len(predicted) + 1) / 2
    return ranks / max(np.abs(ranks).sum(), 1)


RULES: dict[str, Callable[[np.ndarray], np.ndarray]] = {"long": long_positive, "long-short": long_short}


def portfolios(
    windows: Windows, medians: Mapping[str, np.ndarray], settings: Settings
) -> tuple[list[dict[str, Any]], pd.DataFrame]:
    """Each strategy's statistics, and equity curves with a column for each (model, strategy)."""
    market, rows = windows.market, np.flatnonzero(windows.traded)
    if not len(rows):
        return [], pd.DataFrame()
    origins = windows.origin[rows]
    first, stop = origins[0], min(origins[-1] + windows.rebalance + 2, len(market.stamps))
    numbers, column = np.unique(windows.series[rows], return_inverse=True)
    prices = np.full((len(market.stamps), len(numbers)), np.nan)
    for index, number in enumerate(numbers):
        prices[market.series[number].bars, index] = market.outcomes[number]
    # Only a series with no later price has ended: one that is halted across the last bar has not.
    ended = np.isnan(prices[stop - 1 :]).all(axis=0)

    dates = np.split(np.arange(len(rows)), np.flatnonzero(np.diff(origins)) + 1)
    weights = {EQUAL_WEIGHT: np.concatenate([np.full(len(date), 1 / len(date)) for date in dates])}
    for name, median in medians.items():
        predicted = scores.forecast_return(windows.prices[rows, 0], median[rows, : windows.rebalance])
        for strategy, rule in RULES.items():
            if (held := np.concatenate([rule(predicted[date]) for date in dates])).any():
                weights[name, strategy] = held
    stacked = np.stack(list(weights.values()))
    orders = {}
    for date in dates:
        orders[origins[date[0]] - first] = targets = np.zeros((len(weights), len(numbers)))
        targets[:, column[date]] = stacked[:, date]

    per_year = market.bars_per_year
    interest = (1 + settings.risk_free / 100) ** (1 / per_year) - 1
    market_terms = prices[first:stop], orders, settings.cost / 10_000, interest, ended
    ledger = (
        trade(*market_terms)
        if windows.tape is None
        else _trade_on(windows.tape, numbers, first, *market_terms)
    )
    years = (stop - first - 1) / per_year
    sharpes = [sharpe_terms(equity, interest, per_year) for equity in ledger.equity.T]

    def judged(terms: np.ndarray) -> dict[str, Any]:
        return asdict(compare(terms, np.arange(len(terms)), windows.rebalance))

    table = []
    for (name, strategy), equity, traded, terms in zip(
        weights, ledger.equity.T, ledger.traded.T, sharpes, strict=True
    ):
        benchmark = sharpes[0] if name else None
        table.append(
            {
                "model": name or None,
                "strategy": strategy,
                "total_return": 100 * float(equity[-1] - 1),
                "annual_return": 100 * float(equity[-1] ** (1 / years) - 1) if years >= 1 else None,
                "max_drawdown": 100 * max_drawdown(equity),
                "turnover": float(traded.sum() / 2 / years),
                "sharpe": None if terms is None else judged(terms),
                "sharpe_against_equal_weight": (
                    None if terms is None or benchmark is None else judged(terms - benchmark)
                ),
            }
        )
    columns = pd.MultiIndex.from_tuples(list(weights), names=["model", "strategy"])
    return table, pd.DataFrame(ledger.equity, market.stamps[first:stop], columns)


def max_drawdown(equity: np.ndarray) -> float:
    return float(np.max(1 - equity / np.maximum.accumulate(equity)))


def sharpe_terms(equity: np.ndarray, interest: float, bars_per_year: float) -> np.ndarray | None:
    """A series whose mean is the annual Sharpe ratio and whose mean varies as that ratio does.

    This is the delta method: the second term carries the uncertainty of the standard deviation.
    None if the returns do not vary.
    """
    returns = np.divide(equity[1:], equity[:-1], out=np.ones(len(equity) - 1), where=equity[:-1] > 0) - 1
    excess = returns - interest
    if excess.std() < 1e-12:
        return None
    ratio, standard = excess.mean() / excess.std(), (excess - excess.mean()) / excess.std()
    return np.sqrt(bars_per_year) * (ratio + standard - ratio / 2 * (standard**2 - 1))
