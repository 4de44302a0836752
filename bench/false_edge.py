"""How often a backtest's verdicts find an edge in noise, and how often they find a planted one.

    python bench/false_edge.py [--tails] [--trials 1000] [--seed 0]

A simulated market has one common factor, Student's t returns and slowly moving volatility. It is sampled,
scored and judged by the backtest's own code.

mape, pinball   Two forecasters that are equally good by construction. Each errs in drift and in width, and
                its errors last for months and are shared across series. Any verdict but a tie is false.
rank_ic         Momentum, which predicts nothing here. Any verdict but a tie is false.
sharpe          The Sharpe ratio of the market, whose mean return is zero. Any verdict but a tie is false.
direction       Momentum against the base rate. "Better" is false. "Worse" need not be, since the base
                rate is chosen with hindsight.
planted_*       A forecaster that knows a hidden drift, against no change. "Better" is right.

With --tails, returns are independent from bar to bar, so that their true quantiles are known. They are
jointly Student's t, so series also crash together. The level is 1%.

kupiec, christoffersen   The true quantile. A rejection is false.
plain_kupiec             The same without the design effect.
tails                    Two equally good forecasters that err in width. Any verdict but a tie is false.
found_kupiec             A quantile that is breached twice as often as it should be. A rejection is right.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import signal, special

from dualcast.display import terminal_frame
from dualcast.evaluate import scores, tails
from dualcast.evaluate.inference import Verdict, compare
from dualcast.evaluate.panel import TAILS, Panel, Quotes, Settings
from dualcast.evaluate.portfolio import sharpe_terms
from dualcast.evaluate.scores import direction, ranking
from dualcast.evaluate.windows import Windows, origin_range, sample_windows
from dualcast.grammar import DECILES

SETTINGS = Settings(horizons=(16, 32, 64), windows=1500)
TAIL_SETTINGS = Settings(horizons=(1, 5, 16, 64), windows=1500)
CORRELATION = 0.4
PERSISTENCE = 0.98
"""Per bar, of volatility, of the forecasters' errors and of the planted drift."""
PLANTED = 0.1
"""The standard deviation of the planted drift, as a share of volatility."""


class Shape(NamedTuple):
    bars: int
    """From the first origin on."""
    series: int
    volatility: float


SHAPES = {
    "daily": Shape(500, 50, 0.015),
    "one series": Shape(500, 1, 0.015),
    "one year": Shape(250, 50, 0.015),
    "weekly": Shape(750, 9, 0.02),
    "five-minute": Shape(19_000, 25, 0.002),
}


def windows_for(shape: Shape, settings: Settings = SETTINGS) -> Windows:
    """Sampling ignores prices, so one sample serves every trial."""
    bars = np.arange(settings.min_history - 1 + shape.bars)
    market = Panel(pd.Index(bars), [Quotes(str(n), np.ones(len(bars)), bars) for n in range(shape.series)])
    return sample_windows(market, origin_range(market, settings), settings)


def correlated(noise: np.ndarray) -> np.ndarray:
    """Mix the first row into each of the others."""
    return CORRELATION**0.5 * noise[:1] + (1 - CORRELATION) ** 0.5 * noise[1:]


def wandering(rng: np.random.Generator, series: int, length: int, persistence: float) -> np.ndarray:
    """Correlated, stationary AR(1) processes of unit variance, [series, length]."""
    noise = correlated(rng.standard_normal((series + 1, length)))
    noise[:, 1:] *= np.sqrt(1 - persistence**2)
    return signal.lfilter([1], [1, -persistence], noise)


def trial(rng: np.random.Generator, shape: Shape, windows: Windows) -> Iterator[tuple[int, str, Verdict]]:
    """The horizon, the test and its verdict, for one simulated market."""
    length, dates, at_origin = len(windows.market.stamps), windows.origin, (windows.series, windows.origin)
    steps = np.arange(1, windows.horizon + 1)
    volatility = shape.volatility * np.exp(0.35 * wandering(rng, shape.series, length, PERSISTENCE))
    returns = volatility * correlated(rng.standard_t(5, (shape.series + 1, length))) * np.sqrt(3 / 5)
    drift = PLANTED * volatility * wandering(rng, shape.series, length, PERSISTENCE)

    def ahead(log_returns: np.ndarray) -> np.ndarray:
        return np.exp(log_returns[windows.series[:, None], windows.bars[:, 1:]].cumsum(axis=1), dtype="f4")

    def error() -> np.ndarray:
        date = (dates - dates[0]) // windows.stride
        return wandering(rng, shape.series, date[-1] + 1, PERSISTENCE**windows.stride)[windows.series, date]

    def forecaster() -> np.ndarray:
        centre = np.outer(0.03 * volatility[at_origin] * error(), steps).astype("f4")
        width = np.outer(volatility[at_origin] * np.exp(0.2 * error()), np.sqrt(steps)).astype("f4")
        return np.exp(centre[..., None] + width[..., None] * special.ndtri(DECILES).astype("f4"))

    noise, twins = ahead(returns), (forecaster(), forecaster())
    planted, informed = (
        ahead(returns + drift),
        np.exp(np.outer(drift[at_origin], np.cumsum(PERSISTENCE**steps))),
    )
    level = returns.cumsum(axis=1)
    momentum = level[at_origin] - level[windows.series, dates - (SETTINGS.min_history - 1)]
    equity = np.cumprod(1 + returns[:, dates[0] :].mean(axis=0))
    sharpe = sharpe_terms(equity, interest=0, bars_per_year=252)

    for h in SETTINGS.horizons:
        overlap, realised = windows.overlap(h), noise[:, h - 1] - 1
        pairs = {
            "mape": [scores.mape(noise[:, :h], twin[:, :h, scores.MEDIAN]) for twin in twins],
            "pinball": [scores.pinball(noise[:, :h], twin[:, :h]) for twin in twins],
            "planted_mape": [scores.mape(planted[:, :h], median) for median in (informed[:, :h], 1)],
        }
        for test, (ours, theirs) in pairs.items():
            yield h, test, compare(ours - theirs, dates, overlap, lower_is_better=True).verdict
        yield h, "sharpe", compare(sharpe, np.arange(len(sharpe)), overlap=h).verdict
        for test, result in {
            "direction": direction(momentum, realised, dates, overlap),
            "rank_ic": ranking(momentum, realised, dates, overlap),
            "planted_rank_ic": ranking(informed[:, h - 1], planted[:, h - 1], dates, overlap),
        }.items():
            if result is not None:
                yield h, test, result["verdict"]


def study(shape: Shape, trials: int, seed: int = 0) -> pd.DataFrame:
    """The percentage of trials with a finding, by horizon and test; NaN where there is too little data."""
    rng, windows = np.random.default_rng(seed), windows_for(shape)
    verdicts: dict[tuple[int, str], Counter[Verdict]] = defaultdict(Counter)
    for _ in range(trials):
        for horizon, test, verdict in trial(rng, shape, windows):
            verdicts[horizon, test][verdict] += 1
    rates = {}
    for (horizon, test), counts in verdicts.items():
        two_sided = test != "direction" and not test.startswith("planted")
        found = counts[Verdict.BETTER] + two_sided * counts[Verdict.WORSE]
        rates[horizon, test] = np.nan if counts[Verdict.TOO_LITTLE_DATA] else 100 * found / trials
    table = pd.Series(rates).unstack().rename_axis("horizon")
    table.insert(0, "spans", [len(set(windows.origin)) / windows.overlap(h) for h in table.index])
    return table


def crashing(rng: np.random.Generator, series: int, length: int) -> np.ndarray:
    """Sums of jointly Student's t returns, [series, length]."""
    return (
        correlated(rng.standard_normal((series + 1, length))) / np.sqrt(rng.chisquare(5, length) / 5)
    ).cumsum(1)


def tail_study(shape: Shape, trials: int, seed: int = 0, settings: Settings = TAIL_SETTINGS) -> pd.DataFrame:
    """The percentage of trials with a finding, by horizon and test."""
    rng, windows, long = np.random.default_rng(seed), windows_for(shape, settings), 2_000_000
    walk, levels = crashing(rng, 1, long)[0], (0.02, 0.1, *TAILS)
    truth = {h: np.quantile((walk[h:] - walk[:-h])[:: -(-h // 4)], levels) for h in settings.horizons}
    layouts = {h: tails.Overlaps.of(windows, h) for h in settings.horizons}
    date = layouts[settings.horizon].date
    found: dict[tuple[int, str], list[float]] = defaultdict(list)
    for _ in range(trials):
        level = crashing(rng, shape.series, len(windows.market.stamps))
        errors = (wandering(rng, shape.series, date[-1] + 1, PERSISTENCE**windows.stride) for _ in range(2))
        widths = [np.exp(0.2 * error[windows.series, date])[:, None, None] for error in errors]
        for h, (doubled, decile, *edges) in truth.items():
            moves = level[windows.series, windows.origin + h] - level[windows.series, windows.origin]
            true, narrow = (
                tails.breach_tests(moves < edge, moves < decile, 0.01, layouts[h])
                for edge in (edges[0], doubled)
            )
            if true["kupiec"] is None:
                continue
            actual = np.exp(shape.volatility * moves)[:, None]
            ours, theirs = (
                scores.pinball(actual, np.exp(shape.volatility * width * edges), TAILS) for width in widths
            )
            counts, expected = (
                np.array([true["count"], len(moves) - true["count"]]),
                len(moves) * np.array([0.01, 0.99]),
            )
            for test, finding in {
                "kupiec": true["kupiec"] < 0.05,
                "plain_kupiec": 2 * special.rel_entr(counts, expected).sum() > special.chdtri(1, 0.05),
                "christoffersen": true["christoffersen"] < 0.05,
                "tails": compare(ours - theirs, date, layouts[h].overlap).verdict
                in (Verdict.BETTER, Verdict.WORSE),
                "found_kupiec": narrow["verdict"] == "too many",
            }.items():
                found[h, test].append(100 * finding)
    return pd.Series({key: np.mean(own) for key, own in found.items()}).unstack().rename_axis("horizon")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tails", action="store_true")
    args = parser.parse_args()
    run = tail_study if args.tails else study
    tables = {name: run(shape, args.trials, args.seed) for name, shape in SHAPES.items()}
    print(terminal_frame(pd.concat(tables).map("{:.1f}".format, "ignore").fillna("-").reset_index()))


if __name__ == "__main__":
    main()
