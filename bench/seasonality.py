"""What the per-bar scale is worth to a cheap stand-in for the model, and how long it takes.

    python bench/seasonality.py PRICES [--events FILE] [--first DATE] [--last DATE] [--try night=0.2 ...]

The stand-in is an exponentially weighted volatility with Student's t quantiles. It is scored with and without
the scale, and again for each `--try`, which changes fields of `SeasonalityConfig` ("night=0.2;clip=3" changes
two). Losses are in percent of those without the scale. No price after `--last` is used.
"""

import argparse
import ast
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import signal, stats

from dualcast.data import Windows, read_events, read_prices
from dualcast.data.histories import histories_at
from dualcast.display import terminal_table
from dualcast.features import seasonality
from dualcast.forecaster import History
from dualcast.grammar import DECILES
from dualcast.seasonality_config import SeasonalityConfig

PAST, HORIZONS = 512, (1, 5, 16, 64)
LEVELS = np.array([*DECILES, 0.01, 0.025, 0.975, 0.99])
MEMORIES = (0.95, 0.99)
"""Of the two averages of absolute returns. The slower one takes over as the horizon grows."""


class Sample(NamedTuple):
    batches: list[list[History]]
    before: np.ndarray
    """[window, bar]: the returns up to each origin; `after` and `times` are of the bars that followed."""
    after: np.ndarray
    times: np.ndarray
    on_earnings: np.ndarray


def sample(prices: pd.DataFrame, events: pd.DataFrame | None, first: str | None, origins: int) -> Sample:
    steps = max(HORIZONS)
    series = {
        name: (pd.Index(rows["timestamp"]), rows["close"].to_numpy())
        for name, rows in prices.groupby("item_id")
    }
    stamps = pd.Index(prices["timestamp"].unique()).sort_values()[PAST:-steps]
    stamps = stamps[stamps >= first] if first else stamps
    batches, returns, times = [], [], []
    for origin in stamps[
        np.random.default_rng(0).choice(len(stamps), min(origins, len(stamps)), replace=False)
    ]:
        batches.append([])
        for history in histories_at(prices, origin, seasonality.CONTEXT, events=events).histories:
            own, close = series[history.item_id]
            at = own.searchsorted(origin, "right")
            if history.timestamps[-1] == origin and len(history.close) > PAST and at + steps <= len(own):
                batches[-1].append(history)
                returns.append(np.diff(np.log(close[at - PAST - 1 : at + steps])))
                times.append(own[at : at + steps].tz_localize(None).to_numpy("M8[m]").astype(np.int64) % 1440)
    on_earnings = [earnings_bars(history, steps) for batch in batches for history in batch]
    return Sample(batches, *np.hsplit(np.array(returns), [PAST]), np.array(times), np.array(on_earnings))


def earnings_bars(history: History, steps: int) -> np.ndarray:
    events = None if history.events is None else history.events[history.events["kind"] == "earnings"]
    return seasonality.event_bars(replace(history, events=events), steps)[1]


def scales_of(windows: Sample, config: SeasonalityConfig) -> list[np.ndarray]:
    parts = [seasonality.bar_scales(batch, PAST, max(HORIZONS), config) for batch in windows.batches]
    return np.hsplit(np.vstack([table[rows] for table, rows in parts]), [PAST])


def student(freedom: np.ndarray) -> np.ndarray:
    """[step, level]: quantiles of Student's t with a variance of 1."""
    return stats.t.ppf(LEVELS, freedom[:, None]) * np.sqrt(1 - 2 / freedom[:, None])


def score(windows: Sample, before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Losses [pinball or tails, horizon], and each coming return over the spread forecast a bar before it.

    The last column is of those one-bar forecasts. There are many, so it shows small differences best.
    """
    adjusted = np.abs(np.hstack([windows.before / before, windows.after / after]))
    start = adjusted[:, :100].mean(axis=1, keepdims=True)
    # The standard deviation of Student's t with 4 degrees of freedom is sqrt(2) times its mean size.
    fast, slow = (
        np.sqrt(2) * signal.lfilter([1 - m], [1, -m], adjusted, zi=m * start)[0][:, PAST - 1 : -1]
        for m in MEMORIES
    )
    steps = np.arange(after.shape[1])
    weight = 0.7 * 0.97**steps
    spread = np.sqrt((((weight * fast[:, :1] + (1 - weight) * slow[:, :1]) * after) ** 2).cumsum(axis=1))
    errors = windows.after.cumsum(axis=1)[..., None] - spread[..., None] * student(4 + np.log1p(steps) / 2)
    next_spread = np.maximum((0.7 * fast + 0.3 * slow) * after, 1e-12)
    next_errors = windows.after[..., None] - next_spread[..., None] * student(np.array([4.0]))
    losses, next_losses = (
        np.maximum(LEVELS * e, (LEVELS - 1) * e).mean(axis=0) for e in (errors, next_errors)
    )
    table = np.array([*(losses[:horizon].mean(axis=0) for horizon in HORIZONS), next_losses.mean(axis=0)])
    return np.array(
        [part.mean(axis=1) for part in np.hsplit(table, [len(DECILES)])]
    ), windows.after / next_spread


def coverage(windows: Sample, surprises: np.ndarray) -> Iterator[tuple[str, float, float]]:
    """By kind of bar, the percent of returns inside the next bar's 80% band, and outside its 98% band."""
    kinds = {"all": np.ones_like(windows.on_earnings), "earnings": windows.on_earnings}
    if len(times := np.unique(windows.times)) > 1:
        kinds |= {f"{at // 60:02}:{at % 60:02}": windows.times == at for at in times}
    inner, outer = student(np.array([4.0]))[0, [len(DECILES) - 1, -1]]
    for name, chosen in kinds.items():
        if len(sizes := np.abs(surprises[chosen])):
            yield name, 100 * (sizes < inner).mean(), 100 * (sizes > outer).mean()


def microseconds(batch: Windows) -> float:
    """For each series, once the calendar knows its stamps."""
    times = []
    for _ in range(20):
        start = time.process_time()
        seasonality.bar_scales(batch, PAST, max(HORIZONS))
        times.append(time.process_time() - start)
    return 1e6 * min(times) / len(batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prices")
    parser.add_argument("--events")
    parser.add_argument("--first", help="the earliest origin")
    parser.add_argument("--last", help="the last price")
    parser.add_argument("--origins", type=int, default=100)
    parser.add_argument("--series", type=int, default=100)
    parser.add_argument("--try", dest="changes", nargs="*", default=[])
    args = parser.parse_args()
    prices = read_prices(args.prices)[["item_id", "timestamp", "close"]]
    names = prices["item_id"].unique()
    prices = prices[prices["item_id"].isin(names[:: -(-len(names) // args.series)])]
    prices = (prices[prices["timestamp"] <= args.last] if args.last else prices).reset_index(drop=True)
    windows = sample(prices, args.events and read_events(args.events), args.first, args.origins)

    plain, unscaled = score(windows, np.ones_like(windows.before), np.ones_like(windows.after))
    rows, scaled = [["", *(f"{loss} {h}" for loss in ("pinball", "tails") for h in (*HORIZONS, "each"))]], []
    for change in ["", *args.changes]:
        pairs = [pair.split("=") for pair in change.split(";") if pair]
        config = SeasonalityConfig(**{name: ast.literal_eval(value) for name, value in pairs})
        losses, surprises = score(windows, *scales_of(windows, config))
        scaled.append(surprises)
        rows.append([change or "as set", *(f"{100 * (x - 1):+.2f}" for x in (losses / plain).ravel())])
    print(f"{len(windows.after):,} windows", *terminal_table(rows), "", sep="\n")
    rows = [["bars", "in 80%, unscaled", "scaled", "out of 98%, unscaled", "scaled"]]
    for (name, *old), (_, *new) in zip(
        coverage(windows, unscaled), coverage(windows, scaled[0]), strict=True
    ):
        rows.append([name, *(f"{share:.1f}" for pair in zip(old, new, strict=True) for share in pair)])
    batch = Windows.of(max(windows.batches, key=len))
    print(*terminal_table(rows), sep="\n")
    print(
        f"\n{microseconds(batch[:1]):.0f} µs alone, {microseconds(batch):.0f} µs a series among {len(batch)}"
    )


if __name__ == "__main__":
    main()
