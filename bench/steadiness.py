"""How steady risk figures are, and what the model makes of stale and planted series.

python -m bench.steadiness PRICES [--model DIR] [--output FILE]

PRICES holds daily US shares. No price after the validation dates is used.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from dualcast import DualCast, backtest, read_prices
from dualcast.data import Panel, histories_at
from dualcast.evaluate.baselines import GarchT
from dualcast.evaluate.filtered import FilteredT
from dualcast.evaluate.inference import compare
from dualcast.results.risk import PORTFOLIO

RESULTS = Path(__file__).parent / "results" / "steadiness" / "us_daily.json"
START, END = "2023-07-01", "2024-06-28"
CALM, CRASHES = ("2017-10-05", "2023-12-15", END), ("2008-10-10", "2020-03-18")
DAYS, SEEDS, PATHS, STALE = 60, 5, 4096, 0.8


def next_bar(model: DualCast, prices: pd.DataFrame) -> dict[str, float]:
    """The largest change of any series' 99% VaR or ES, in percent."""

    def losses(horizon: int, seed: int) -> np.ndarray:
        forecast = model.forecast(prices, horizon, origin=END, seed=seed, progress=False)
        return forecast.risk(levels=[0.99], steps=[1])[["var", "es"]].to_numpy()

    first = losses(1, 0)
    return {
        "with the seed": 100 * max(abs(losses(1, seed) / first - 1).max() for seed in range(1, SEEDS)),
        "with the horizon": 100 * max(abs(losses(horizon, 0) / first - 1).max() for horizon in (5, 64, 256)),
    }


def daily_change(forecaster: Any, prices: pd.DataFrame) -> float:
    """The median change of the next bar's 99% VaR from one day to the next, in percent."""
    panel, days = Panel.of(prices), []
    for origin in np.sort(prices["timestamp"].unique())[-DAYS:]:
        histories = histories_at(panel, origin, forecaster.context).histories
        days.append(1 - forecaster.predict(histories, 1, [0.01])[:, 0, 0] / histories.last_close)
    return 100 * np.median(abs(np.divide(days[1:], days[:-1]) - 1))


def over_seeds(model: DualCast, prices: pd.DataFrame, origin: str) -> dict[str, float]:
    """Ten-step figures. A ratio is the largest over the smallest, and the books weigh all series equally."""
    listed = prices.loc[prices["timestamp"] == origin, "item_id"]
    prices, volatility, short, long = prices[prices["item_id"].isin(listed)], [], [], []
    for seed in range(SEEDS):
        forecast = model.forecast(prices, 10, origin=origin, seed=seed, paths=PATHS, progress=False)
        weights = pd.Series(1 / len(forecast.item_ids), forecast.item_ids)
        sold, bought = (
            forecast.risk(side * weights, levels=[0.99], steps=[10]).set_index("item_id") for side in (-1, 1)
        )
        volatility.append(sold["volatility"].drop(PORTFOLIO))
        short.append(sold.loc[PORTFOLIO, "es"])
        long.append(bought.loc[PORTFOLIO, "var"])
    return {
        "series": len(weights),
        "worst series' volatility, ratio": (np.max(volatility, 0) / np.min(volatility, 0)).max(),
        "short book's 99% ES, ratio": max(short) / min(short),
        "long book's 99% VaR, deviation over mean, %": 100 * np.std(long, ddof=1) / np.mean(long),
    }


def stale_misses(model: DualCast, prices: pd.DataFrame) -> dict[str, Any]:
    """How often the next close leaves the 98% band, in percent with a 95% margin, if most closes repeat."""
    closes = prices.pivot(index="timestamp", columns="item_id", values="close")
    stale = closes.mask(np.random.default_rng(0).random(closes.shape) < STALE).ffill().where(closes.notna())
    models = [model.forecaster(mode="fast"), FilteredT.name, GarchT.name]
    result = backtest(stale, models, horizons=[1], start=START, windows=4000, allow_in_sample=True)
    windows = result.windows
    actual, figures = windows.prices[windows.scored, 1], {"windows": int(windows.scored.sum())}
    for name in model.name, *models[1:]:
        low, high = result.forecasts[name].at((0.01, 0.99))[windows.scored, 0].T
        found = compare(100.0 * ((actual < low) | (high < actual)), windows.origin[windows.scored], 1)
        figures[name] = [found.difference, found.high and found.high - found.difference]
    return figures


def planted(model: DualCast) -> dict[str, float]:
    noise = np.random.default_rng(0).standard_t(6, (2000, 257 + 32)) / 1.5**0.5
    fund = 100 * np.exp(np.cumsum(1e-4 * (1 + noise), 1))
    low, high = model.forecast(fund[:, :257], 32, progress=False).band.T
    figures = {
        "a cash fund's 80% band at 32 steps": 100 * np.mean((low < fund[:, -1]) & (fund[:, -1] < high))
    }
    for slope in (0.5, 0.0):
        returns = lfilter([0.012], [1, -slope], noise[:, :257])
        closes = 100 * np.exp(returns.cumsum(1))
        moves = np.log(model.forecast(closes, 1, progress=False).median[:, 0] / closes[:, -1])
        figures[f"slope of an AR(1) of {slope}"] = np.polyfit(returns[:, -1], moves, 1)[0]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prices")
    parser.add_argument("--model")
    parser.add_argument("--output", type=Path, default=RESULTS)
    args = parser.parse_args()
    model, prices = DualCast.from_pretrained(args.model), read_prices(args.prices)
    prices = prices[prices["timestamp"] <= END]
    ids = np.sort(prices.loc[prices["timestamp"] == END, "item_id"].to_numpy())
    many, few = (prices[prices["item_id"].isin(ids[::stride])] for stride in (5, 12))
    figures = {
        "the next bar's VaR and ES change": next_bar(model, few),
        "daily change": {own.name: daily_change(own, few) for own in (model, FilteredT(), GarchT())},
        "over seeds": {origin: over_seeds(model, many, origin) for origin in (*CALM, *CRASHES)},
        "stale closes": stale_misses(model, many),
        "planted": planted(model),
    }
    text = json.dumps(json.loads(json.dumps(figures), parse_float=lambda own: round(float(own), 4)), indent=1)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    main()
