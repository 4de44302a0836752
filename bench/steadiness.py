"""How steady the next bar's 99% VaR is, and what the model finds in planted series.

python -m bench.steadiness PRICES [--end 2024-06-28] [--model DIR]
"""

import argparse

import numpy as np
from scipy.signal import lfilter

from dualcast import DualCast, read_prices
from dualcast.data import histories_at
from dualcast.evaluate.baselines import GarchT

SERIES, DAYS, SEEDS = 40, 60, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prices")
    parser.add_argument("--end", default="2024-06-28", help="the last origin")
    parser.add_argument("--model")
    args = parser.parse_args()
    model, prices = DualCast.from_pretrained(args.model), read_prices(args.prices)
    ids = prices.loc[prices["timestamp"] == args.end, "item_id"]
    prices = prices[
        prices["item_id"].isin(ids[:: max(len(ids) // SERIES, 1)]) & (prices["timestamp"] <= args.end)
    ]

    def losses(horizon: int, seed: int) -> np.ndarray:
        """[2, series]: VaR and ES."""
        forecast = model.forecast(prices, horizon, seed=seed, quantiles=[0.01])
        last = np.array([history.close[-1] for history in forecast.histories])
        worst = np.sort(forecast.paths[..., 0])[:, : forecast.paths.shape[1] // 100]
        return 1 - np.stack([forecast.quantiles[:, 0, 0], worst.mean(1)]) / last

    by_seed = np.stack([losses(1, seed) for seed in range(SEEDS)])
    print("over seeds, VaR and ES:", (by_seed.std(0, ddof=1) / by_seed.mean(0)).mean(1).round(5))
    print(
        "with the horizon:", max(abs(losses(horizon, 0) / by_seed[0] - 1).max() for horizon in (5, 64, 256))
    )
    closes = prices[["item_id", "timestamp", "close"]]
    cases = {"all inputs": (model, prices), "closes alone": (model, closes), "GARCH-t": (GarchT(), closes)}
    for name, (forecaster, table) in cases.items():
        days = []
        for origin in np.sort(prices["timestamp"].unique())[-DAYS:]:
            histories = histories_at(table, origin, forecaster.context).histories
            quantiles = forecaster.predict(histories, 1, [0.01])[:, 0, 0]
            days.append(1 - quantiles / [history.close[-1] for history in histories])
        print(f"daily change, {name}: {np.median(abs(np.divide(days[1:], days[:-1]) - 1)):.2%}")

    noise = np.random.default_rng(0).standard_t(6, (2000, 257 + 32)) / 1.5**0.5
    fund = 100 * np.exp(np.cumsum(1e-4 * (1 + noise), 1))
    low, high = model.forecast(fund[:, :257], 32, progress=False).band.T
    print(
        f"a cash fund's 80% band at 32 steps covers {np.mean((low < fund[:, -1]) & (fund[:, -1] < high)):.1%}"
    )
    for planted in (0.5, 0.0):
        returns = lfilter([0.012], [1, -planted], noise[:, :257])
        closes = 100 * np.exp(returns.cumsum(1))
        moves = np.log(model.forecast(closes, 1, progress=False).median[:, 0] / closes[:, -1])
        print(f"slope recovered from an AR(1) of {planted}: {np.polyfit(returns[:, -1], moves, 1)[0]:.3f}")


if __name__ == "__main__":
    main()
