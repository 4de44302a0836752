"""Portfolio VaR and ES on daily shares, pooled over equal-weight, single-sector and long-short books.

    python bench/risk.py DATA/{us,cn}_daily --start 2023-07-01 --end 2024-06-30 --vary anchor._TRUST=0.5
    python bench/risk.py DATA/{us,cn,jp}_daily --start 2024-07-01 --save
    python bench/risk.py

The first scores a change to a constant on validation dates, the second writes results/risk, and the
third prints the tables of docs/risk-accuracy.md from that file.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from tabulate import tabulate

from dualcast import DualCast, read_prices
from dualcast.data import WindowBuilder
from dualcast.data.book import Book
from dualcast.data.exposures import Line
from dualcast.evaluate.books import HISTORICAL, METHODS, BookTest, Records, book_scores
from dualcast.evaluate.panel import Panel

RESULTS = Path(__file__).parent / "results" / "risk" / "test.json"
STEPS, UNIVERSE, HISTORY = (1, 10), 200, 450
DRAWS = {5: 3, 25: 2, 200: 1}
"""Books of each kind, by their number of names."""
KINDS = ("equal-weight", "single-sector", "long-short")


def choose_books(market: Panel, first: int) -> dict[tuple[str, int, int], Book]:
    """Among names with a price on every scored day, since a halt leaves a book without a forecast.

    The files name no sectors. One is a random name and those most correlated with it before the first origin.
    """
    random, days = np.random.default_rng(0), len(market.stamps) - first
    places = [own.bars.searchsorted(first) for own in market.series]
    whole = [
        row
        for row, (own, at) in enumerate(zip(market.series, places, strict=True))
        if at >= HISTORY and len(own.bars) - at >= days
    ]
    rows = np.sort(random.permutation(whole)[:UNIVERSE])
    closes = pd.DataFrame({row: pd.Series(market.series[row].close, market.series[row].bars) for row in rows})
    likeness = np.log(closes.loc[first - HISTORY : first]).diff().corr().to_numpy()
    books = {}
    for size, draws in DRAWS.items():
        count = min(size, len(rows))
        for draw in range(draws):
            for kind in KINDS:
                chosen, weights = random.permutation(len(rows)), np.full(count, 1 / count)
                if kind == "single-sector":
                    chosen = np.argsort(-likeness[chosen[0]])
                if kind == "long-short":
                    short = random.permutation(count) < count // 2
                    weights = np.where(short, -0.5 / short.sum(), 0.5 / (~short).sum())
                names = (market.series[row].item_id for row in np.sort(rows[chosen[:count]]))
                books[kind, size, draw] = Book(list(map(Line, names, weights.tolist())))
    return books


def score_set(folder: str, args: argparse.Namespace) -> tuple[Records, list[Any], pd.Index, int]:
    for change in args.vary:
        target, value = change.split("=")
        patch(f"dualcast.results.{target}", json.loads(value)).start()
    prices = read_prices(Path(folder, "prices.parquet"))
    # A set ends where most of its series do.
    prices = prices[prices["timestamp"] <= prices.groupby("item_id")["timestamp"].max().mode().max()]
    market = Panel.of(
        prices[prices["timestamp"] >= pd.Timestamp(args.start) - pd.DateOffset(years=4)], args.end
    )
    first = market.first_bar_from(args.start)
    books = choose_books(market, first)
    test = BookTest(market, list(books.values()), np.array(STEPS), WindowBuilder(jumps="keep"), 97)
    models = {"dualcast": DualCast.from_pretrained(args.model).forecaster(mode="fast")}
    records = test.run(models, test.origins(range(first, len(market.stamps)), args.origins))
    return records, list(books), market.stamps, len(test.held)


def digest(records: Records) -> dict[str, Any]:
    def brief(card: dict[str, Any]) -> dict[str, Any]:
        level = card["levels"]["0.99"]
        return {
            "tail_loss": card["tail_loss"],
            "fz0": card["fz0"],
            "breached": {name: own["breaches"]["rate"] for name, own in card["levels"].items()},
            "kupiec": level["breaches"]["kupiec"],
            "loss_over_es": card["levels"]["0.975"]["loss_over_es"],
            "against": card["against"],
        }

    scores = book_scores(records, STEPS)
    for cards in scores.values():
        for name in cards:
            cards[name] = brief(cards[name]) | ({"against": {}} if name in METHODS else {})
    return scores


def measure(args: argparse.Namespace) -> dict[str, Any]:
    with ProcessPoolExecutor(len(args.sets)) as pool:
        scored = pool.map(partial(score_set, args=args), args.sets)
        sets = {Path(folder).name: own for folder, own in zip(args.sets, scored, strict=True)}
    days = np.unique(np.concatenate([stamps[own.origin] for own, _, stamps, _ in sets.values()]))
    calendar = np.unique(np.concatenate([stamps for _, _, stamps, _ in sets.values()]))
    parts = [
        own._replace(book=own.book + at * len(books), origin=calendar.searchsorted(stamps[own.origin]))
        for at, (own, books, stamps, _) in enumerate(sets.values())
    ]
    pooled = Records(
        *(np.concatenate([part[field] for part in parts]) for field in range(3)),
        {name: np.concatenate([part.forecasts[name] for part in parts]) for name in parts[0].forecasts},
    )
    books = next(iter(sets.values()))[1]
    kinds, sizes = (np.array([book[at] for book in books])[pooled.book % len(books)] for at in (0, 1))
    groups = {"all": pooled} | {name: own[0] for name, own in sets.items()}
    groups |= {kind: pooled.take(kinds == kind) for kind in KINDS}
    groups |= {f"{size} names": pooled.take(sizes == size) for size in DRAWS}
    return {
        "origins": [str(days[0])[:10], str(days[-1])[:10]],
        "sets": {
            name: {"origins": len(set(own.origin)), "names": names}
            for name, (own, _, _, names) in sets.items()
        },
        "books": len(books),
        "groups": {name: digest(own) for name, own in groups.items()},
    }


def tables(results: dict[str, Any]) -> str:
    def change(card: dict[str, Any], cards: dict[str, Any], other: str) -> str:
        base, found = cards[other]["tail_loss"], card["against"][other]
        margin = (
            "" if found["high"] is None else f" ± {100 * (found['high'] - found['difference']) / base:.1f}"
        )
        return f"{100 * found['difference'] / base:+.1f}{margin}"

    pooled, rows = results["groups"]["all"], []
    for step, cards in pooled.items():
        for name, card in cards.items():
            relative = 100 * (card["tail_loss"] / cards[HISTORICAL]["tail_loss"] - 1)
            breached = (f"{rate:.2f}%" for rate in card["breached"].values())
            rows.append(
                [
                    step,
                    name,
                    *breached,
                    f"{card['loss_over_es'] or np.nan:.2f}",
                    f"{card['fz0']:.3f}",
                    f"{relative:+.1f}%",
                ]
            )
    heads = ["Step", "Method", "97.5% VaR breached", "99% VaR breached", "Loss / ES", "FZ0", "Tail loss"]
    methods = tabulate(rows, heads, "github", disable_numparse=True)
    rows = [
        [group, step, f"{cards['dualcast']['breached']['0.99']:.2f}%"]
        + [change(cards["dualcast"], cards, other) for other in METHODS]
        for step in pooled
        for group, steps in results["groups"].items()
        for cards in [steps[step]]
    ]
    heads = ["Books", "Step", "99% VaR breached", *(f"Against {name}" for name in METHODS)]
    return methods + "\n\n" + tabulate(rows, heads, "github", disable_numparse=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sets", nargs="*", help="folders with a prices.parquet")
    parser.add_argument("--model")
    parser.add_argument("--start")
    parser.add_argument("--end")
    parser.add_argument("--origins", type=int, default=1000, help="the most in a set")
    parser.add_argument("--vary", action="append", default=[], metavar="MODULE.CONSTANT=VALUE")
    parser.add_argument("--save", action="store_true")
    args = parser.parse_args()
    results = measure(args) if args.sets else json.loads(RESULTS.read_text())
    if args.save:
        rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.5g}"))
        RESULTS.write_text(json.dumps(results := rounded) + "\n")
    print(results["origins"], results["sets"], tables(results), sep="\n\n")


if __name__ == "__main__":
    main()
