"""Books that a plain correlation matrix gets wrong, a stress test on the worst days, and sampling noise.

    python bench/risk_cases.py DATA --start 2023-07-01 --end 2024-06-30 [--only spread coins]
    python bench/risk_cases.py DATA --start 2024-07-01 --end 2026-07-31 --save

DATA holds us_daily, jp_daily and multi_daily. docs/risk-accuracy.md has the results.
"""

import argparse
import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pandas as pd

from dualcast import DualCast, Forecast
from dualcast.grammar import DECILES
from dualcast.results.scenarios import book_scenarios, parts_at

RESULTS = Path(__file__).parent / "results" / "risk" / "cases.json"
SPY, BITCOIN = "etf_equity_SPY", "crypto_BTC"
LEVELS = np.array(DECILES)


class Cases:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.model = args, DualCast.from_pretrained(args.model)
        self.read = cache(self._read)

    def spread(self) -> dict[str, float]:
        """GOOG against GOOGL."""
        prices, book = self.prices("us_daily", ["GOOG", "GOOGL"]), {"GOOG": 0.5, "GOOGL": -0.5}
        paths, actual = self.scored(prices, book, self.days(prices)[::2], 10)
        low, high = np.quantile(paths, [0.1, 0.9], 1)
        return {"origins": len(actual), "80% band covers": np.mean((low < actual) & (actual < high))}

    def coins(self) -> dict[str, float]:
        """70% SPY and 30% Bitcoin, from Friday's closes to the next of both."""
        prices = self.prices("multi_daily", [SPY, BITCOIN])
        days = self.days(prices)
        paths, actual = self.scored(prices, {SPY: 0.7, BITCOIN: 0.3}, days[days.day_of_week == 4], 1)
        return {"origins": len(actual), "97.5% VaR breached": np.mean(actual < np.quantile(paths, 0.025, 1))}

    def earlier_close(self) -> dict[str, float]:
        """The next bar of 20 Asian shares, in a book with SPY and alone."""
        names = self.names(self.args.asia, 20)
        prices = pd.concat([self.prices(self.args.asia, names), self.prices("multi_daily", [SPY])])
        # Before a holiday in New York the book's step is longer than the basket's.
        days, own = self.days(prices), self.days(self.prices(self.args.asia, names))
        basket, days = dict.fromkeys(names, 0.035), days[:-1][np.diff(own.searchsorted(days)) == 1]
        losses = [
            pinball(np.quantile(paths, LEVELS, 1).T, actual)
            for book in (basket | {SPY: 0.3}, basket)
            for paths, actual in [self.scored(prices, book, days, 1, part=basket)]
        ]
        return {"origins": len(days), "change in pinball loss": losses[0] / losses[1] - 1}

    def stress(self) -> dict[str, float]:
        """Books of 25 shares given SPY's move on its 30 worst days, beside betas from the 252 days before."""
        names = self.names("us_daily", 100)
        prices = pd.concat([self.prices("us_daily", names), self.prices("multi_daily", [SPY])])
        returns = closes_of(prices).dropna().pct_change()
        random, found = np.random.default_rng(0), []
        for day in returns.loc[self.args.start : self.args.end, SPY].nsmallest(30).index:
            past, move = returns[:day].iloc[-253:-1], returns.loc[day, SPY]
            forecast = self.forecast(prices, past.index[-1], 1).given({SPY: move})
            for short in False, False, True, True:
                weights = np.where(short & (np.arange(25) < 12), -0.04, 0.04)
                book = pd.Series(weights, random.choice(names, 25, replace=False))
                own = past[book.index] @ book
                beta = own.cov(past[SPY]) / past[SPY].var()
                plain = NormalDist(beta * move, (own - beta * past[SPY]).std())
                paths = weights @ scenarios(forecast, book.to_dict(), 1)[0]
                quantiles = np.quantile(paths, LEVELS), [*map(plain.inv_cdf, LEVELS)]
                found.append((short, quantiles, returns.loc[day, book.index] @ book))
        shorts, quantiles, actual = map(np.array, zip(*found, strict=True))
        scores = {}
        for kind, rows in ("long", ~shorts), ("long-short", shorts):
            for name, own in zip(("given", "betas"), quantiles[rows].swapaxes(0, 1), strict=True):
                inside = (own[:, 0] < actual[rows]) & (actual[rows] < own[:, -1])
                scores[f"{kind}, {name}"] = {
                    "mean error": np.mean(own[:, 4] - actual[rows]),
                    "mean absolute error": np.abs(own[:, 4] - actual[rows]).mean(),
                    "pinball loss": pinball(own, actual[rows]),
                    "80% band covers": inside.mean(),
                }
        return scores

    def seeds(self) -> dict[str, float]:
        """Over 12 seeds with 4,096 paths, at step 10 and 99%: the VaR's deviation over its mean."""
        names, scores = self.names("us_daily", 100), {}
        prices = self.prices("us_daily", names)
        forecasts = [
            self.forecast(prices, self.days(prices)[0], 10, seed=seed, paths=4096) for seed in range(12)
        ]
        for size, short in (5, False), (25, False), (100, False), (25, True):
            weights = np.where(short & (np.arange(size) % 2 == 0), -1, 1) / size
            book = dict(zip(names, weights, strict=False))
            parts = np.stack([weights[:, None] * scenarios(own, book, 10)[0] for own in forecasts], 1)
            worst = np.sort(parts.sum(0))[:, :41]
            shares = parts_at(parts, worst.mean(1, keepdims=True))[..., 0] / worst.mean(1)
            scores[f"{size} names{', long-short' * short}"] = {
                "VaR": worst[:, -1].std(ddof=1) / -worst[:, -1].mean(),
                "widest range of a share of ES": np.ptp(shares, axis=1).max(),
            }
        return scores

    def scored(
        self,
        prices: pd.DataFrame,
        book: dict[str, float],
        days: pd.Index,
        step: int,
        part: dict | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The scenarios [origin, path] and outcomes of a book, or of a part of it."""
        closes, weights = (
            closes_of(prices)[list(book)],
            np.array([(part or book).get(name, 0) for name in book]),
        )

        def each() -> Iterator[tuple[np.ndarray, float]]:
            for day in days:
                returns, bars = scenarios(self.forecast(prices, day, step), book, step)
                later = [own[day:].dropna() for _, own in closes.items()]
                if all(len(own) > count for own, count in zip(later, bars, strict=True)):
                    growth = [own.iloc[count] / own.iloc[0] for own, count in zip(later, bars, strict=True)]
                    yield weights @ returns, weights @ (np.array(growth) - 1)

        return tuple(map(np.array, zip(*each(), strict=True)))

    def forecast(self, prices: pd.DataFrame, day: pd.Timestamp, horizon: int, **options: int) -> Forecast:
        return self.model.forecast(prices, horizon, origin=str(day.date()), jumps="keep", **options)

    def days(self, prices: pd.DataFrame) -> pd.Index:
        """The scored days on which every series has a close."""
        return closes_of(prices).dropna().loc[self.args.start :].index

    def names(self, folder: str, count: int) -> list[str]:
        """Some that have every price, at random."""
        sizes = self.read(folder).groupby("item_id").size()
        return np.random.default_rng(0).choice(sizes.index[sizes >= sizes.median()], count, False).tolist()

    def prices(self, folder: str, names: list[str]) -> pd.DataFrame:
        return self.read(folder)[self.read(folder)["item_id"].isin(names)]

    def _read(self, folder: str) -> pd.DataFrame:
        start, end = pd.Timestamp(self.args.start) - pd.DateOffset(years=3), pd.Timestamp(self.args.end)
        wanted = [("timestamp", ">=", start), ("timestamp", "<=", end)]
        return pd.read_parquet(Path(self.args.data, folder, "prices.parquet"), filters=wanted)


def closes_of(prices: pd.DataFrame) -> pd.DataFrame:
    return prices.pivot(index="timestamp", columns="item_id", values="close")


def scenarios(forecast: Forecast, book: dict[str, float], step: int) -> tuple[np.ndarray, np.ndarray]:
    """The returns [position, path], and the bars for which each position is held."""
    rows = np.array([forecast.item_ids.index(name) for name in book])
    found = book_scenarios(forecast._joint, rows, np.array([*book.values()]), [step])
    return found.returns[:, 0], found.periods.bars[:, 0]


def pinball(quantiles: np.ndarray, actual: np.ndarray) -> float:
    errors = actual[:, None] - quantiles
    return 2 * np.mean(errors * (LEVELS - (errors < 0)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data")
    parser.add_argument("--model")
    parser.add_argument("--start", required=True)
    parser.add_argument("--end", required=True)
    parser.add_argument(
        "--asia", default="jp_daily", help="hk_daily leaves Japan unseen while settings are chosen"
    )
    parser.add_argument("--only", nargs="+", default=["spread", "coins", "earlier_close", "stress", "seeds"])
    parser.add_argument("--save", action="store_true")
    args = parser.parse_args()
    cases, results = Cases(args), {}
    for name in args.only:
        results[name] = json.loads(
            json.dumps(getattr(cases, name)()), parse_float=lambda text: round(float(text), 5)
        )
        print(name, results[name], flush=True)
    if args.save:
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
