"""What text is worth to FTS-Text-MoE: errors with intervals, and portfolios after costs.

    python -m bench.moe real DATA --model DIR --price-only DIR [--peer SPEC ...] [backtest options]
    python -m bench.moe sizes DATA --model DIR DIR... [backtest options]
    python -m bench.moe planted FOLDER

DATA is a folder with prices.parquet and *news.parquet. `planted` simulates its data in FOLDER and trains
moe-mini there, unless that has been done. `--save NAME` keeps the figures in bench/results/moe/NAME.json.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from bench import planted, store
from dualcast import backtest, read_news, read_prices
from dualcast.cli.backtest import horizons
from dualcast.evaluate import scores
from dualcast.evaluate.inference import compare
from dualcast.evaluate.models import REFERENCE
from dualcast.evaluate.walk import Backtest
from dualcast.files import atomic_path
from dualcast.forecaster import AS_OF
from dualcast.pipeline.text_moe import TextMoE

RESULTS = store.RESULTS / "moe"
TEXT, SHUFFLED, REMOVED, PRICE_ONLY, RAW = "text", "shuffled text", "text removed", "price only", "raw: "


def variants(model: Path, prefix: str = "") -> list[str]:
    options = {TEXT: "", SHUFFLED: ",news=shuffled", REMOVED: ",news=none"}
    return [f"{model}{option},name={prefix}{name}" for name, option in options.items()]


def unweighted(model: Path, folder: Path) -> Path:
    """A copy whose median is the network's own path, as in the paper."""
    saved = TextMoE.from_pretrained(model).checkpoint
    calibration = replace(saved.calibration, weights=np.ones_like(saved.calibration.weights))
    TextMoE(replace(saved, calibration=calibration)).save_pretrained(folder)
    return folder


def losses(result: Backtest, name: str, horizon: int) -> dict[str, np.ndarray]:
    """For each window, over steps 1 to `horizon`. Errors are those of the median's log return, in percent."""
    scored = result.windows.scored
    actual, deciles = result.windows.prices[scored, 1 : 1 + horizon], result.quantiles[name][scored, :horizon]
    errors = 100 * np.log(deciles[..., scores.MEDIAN] / actual)
    pinball = scores.pinball(actual, deciles)
    return {"mse": np.square(errors).mean(1), "mae": np.abs(errors).mean(1), "pinball": pinball}


def score(result: Backtest, horizon: int, independent: bool) -> dict[str, Any]:
    """Each model's means and their differences from no change. Text is also compared with its controls."""
    windows = result.windows
    dates = np.flatnonzero(windows.scored) if independent else windows.origin[windows.scored]
    overlap = 1 if independent else windows.overlap(horizon)
    own = {name: losses(result, name, horizon) for name in result.quantiles}

    def against(name: str, rival: str) -> dict[str, Any]:
        """In percent of the rival's mean."""
        changes = {kind: 100 * (own[name][kind] - loss) / loss.mean() for kind, loss in own[rival].items()}
        return {k: asdict(compare(c, dates, overlap, lower_is_better=True)) for k, c in changes.items()}

    table = {}
    for name in own:
        controls = [name.removesuffix(TEXT) + control for control in (SHUFFLED, REMOVED, PRICE_ONLY)]
        rivals = [REFERENCE, *(c for c in controls if c in own and name.removeprefix(RAW) == TEXT)]
        table[name] = {kind: float(loss.mean()) for kind, loss in own[name].items()} | {
            "coverage": result.scores["horizons"][str(horizon)]["models"][name]["coverage"]["80"],
            "against": {rival: against(name, rival) for rival in rivals if rival != name},
        }
    return table


def evidence(data: Path, models: list[Any], independent: bool = False, **options: Any) -> dict[str, Any]:
    prices, news = read_prices(data / "prices.parquet"), read_news(sorted(data.glob("*news.parquet")))
    result = backtest(prices, models, news=news, **options)
    protocol = result.scores["protocol"]
    return {
        "protocol": protocol,
        "labels": {name: about["label"] for name, about in result.scores["models"].items()},
        "horizons": {str(h): score(result, h, independent) for h in protocol["horizons"]},
        "portfolios": [] if independent else result.scores["portfolios"],
    }


def real(args: argparse.Namespace) -> dict[str, Any]:
    names = ("horizons", "start", "rebalance", "windows", "as_of", "news_within", "output")
    options = {name: value for name in names if (value := getattr(args, name)) is not None}
    with tempfile.TemporaryDirectory() as scratch:
        models = [
            *variants(args.model),
            f"{args.price_only},name={PRICE_ONLY}",
            *variants(unweighted(args.model, Path(scratch, "text")), RAW),
            f"{unweighted(args.price_only, Path(scratch, 'prices'))},name={RAW}{PRICE_ONLY}",
        ]
        return evidence(args.data, [*models, *args.peer], **options)


def sizes(args: argparse.Namespace) -> dict[str, Any]:
    """Each model as it forecasts, and with its network's own path."""
    with tempfile.TemporaryDirectory() as scratch:
        raw = [f"{unweighted(own, Path(scratch, own.name))},name={RAW}{own.name}" for own in args.model]
        options = {"start": args.start, "windows": args.windows, "horizons": [1, 16, 64]}
        return evidence(args.data, [*args.model, *raw], **options) | {"portfolios": []}


def on_planted(args: argparse.Namespace) -> dict[str, Any]:
    """Simulated series are independent, so each counts as its own observation."""
    truth, model = planted.write_sets(args.folder, test=800), args.folder / "model"
    if not (model / "moe.json").exists():
        split = ["--train-end", planted.TRAIN_END, "--validation-end", planted.VALIDATION_END]
        paths = ["--data", str(args.folder / "train"), "--output", str(model)]
        subprocess.run([sys.executable, "-m", "dualcast", "train", "moe-mini", *split, *paths], check=True)
    models = [*variants(model), planted.Oracle(truth)]
    found = evidence(args.folder / "test", models, True, **planted.backtest_options())
    table = found["horizons"][str(planted.HORIZON)]
    found["share_of_oracle_gain"] = {
        name: {
            kind: (table[REMOVED][kind] - table[name][kind]) / (table[REMOVED][kind] - table["oracle"][kind])
            for kind in ("mse", "mae", "pinball")
        }
        for name in (TEXT, SHUFFLED)
    }
    return found


def interval(comparison: dict[str, Any] | None) -> str:
    if comparison is None:
        return ""
    middle, high = comparison["difference"], comparison["high"]
    return f"{middle:+.2f}" + (" (too little data)" if high is None else f" ± {high - middle:.2f}")


def show(found: dict[str, Any]) -> None:
    print(json.dumps(found["protocol"]))
    for horizon, table in found["horizons"].items():
        print(
            f"\n| Horizon {horizon} | MSE | MAE | Pinball | 80% band | Against | MSE % | MAE % | Pinball % |"
        )
        for name, row in table.items():
            means = [f"{row[kind]:.3f}" for kind in ("mse", "mae", "pinball", "coverage")]
            for rival, changes in (row["against"] or {"": {}}).items():
                print("|", " | ".join([name, *means, rival, *map(interval, changes.values())]), "|")
    if found["portfolios"]:
        print("\n| Model | Strategy | Return % | Sharpe | Against equal weight |")
    for row in found["portfolios"]:
        cells = row["model"] or "", row["strategy"], f"{row['total_return']:+.1f}"
        ratios = map(interval, (row["sharpe"], row["sharpe_against_equal_weight"]))
        print("|", " | ".join([*cells, *ratios]), "|")
    for name, shares in found.get("share_of_oracle_gain", {}).items():
        print(f"{name}, share of the oracle's gain:", ", ".join(f"{k} {v:.0%}" for k, v in shares.items()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.moe", description=__doc__.partition("\n")[0])
    commands = parser.add_subparsers(required=True)
    on_prices, simulated = commands.add_parser("real"), commands.add_parser("planted")
    add = on_prices.add_argument
    add("data", type=Path)
    add("--model", type=Path, required=True, help="trained with the text")
    add("--price-only", type=Path, required=True, help="the same recipe, trained without it")
    add("--peer", action="append", default=[], help="as for dualcast backtest --model")
    add("--horizons", type=horizons)
    add("--start")
    add("--rebalance", type=int)
    add("--output", help="for the backtest's own files, from which a run resumes")
    add("--windows", type=int)
    add("--as-of", choices=AS_OF)
    add("--news-within", type=int)
    simulated.add_argument("folder", type=Path)
    by_size = commands.add_parser("sizes")
    by_size.add_argument("data", type=Path)
    by_size.add_argument("--model", type=Path, nargs="+", required=True)
    by_size.add_argument("--start")
    by_size.add_argument("--windows", type=int, default=400)
    for command, work in ((on_prices, real), (by_size, sizes), (simulated, on_planted)):
        command.add_argument("--save", metavar="NAME")
        command.set_defaults(work=work)
    args = parser.parse_args()
    found = args.work(args)
    if args.save:
        with atomic_path(RESULTS / f"{args.save}.json") as path:
            path.write_text(json.dumps(found) + "\n")
    show(found)


if __name__ == "__main__":
    main()
