"""`dualcast backtest`: test whether a model beats the baselines."""

import argparse
import logging
import os
import sys
from dataclasses import fields
from pathlib import Path

from dualcast.cli.reading import (
    add_history_arguments,
    add_reading_arguments,
    add_weights_argument,
    load_events,
    load_news,
    load_prices,
    load_weights,
    refuse_overwrite,
    show,
    weights_file,
)


def horizons(text: str) -> list[int]:
    return [int(part) for part in text.replace(",", " ").split()]


def quantiles(text: str) -> list[float]:
    return [float(part) for part in text.replace(",", " ").split()]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prices", nargs="+", metavar="PRICES", help="price files, or folders of them")
    add("--output", required=True, metavar="DIR", help="where results go; an interrupted run there resumes")
    add(
        "--news",
        metavar="FILE",
        help="news, passed to each model as it became known, with a study of its worth",
    )
    add(
        "--model",
        action="append",
        metavar="SPEC",
        help="dualcast, a checkpoint folder, filtered-t, garch-t, garch-t-scaled, gjr-fhs, har, prompted, "
        "chronos-2, chronos-bolt-tiny, timesfm-2.5 or module:attribute, with any options after commas, "
        "as in dualcast,without=volume,name=plain. "
        "Repeat it for more models. no-change, drift and ewma always run "
        "(default: dualcast, filtered-t and garch-t)",
    )
    add_weights_argument(parser)
    add("--steps", type=horizons, metavar="N,N", help="bars ahead for its VaR and ES (default: 1,10)")
    add("--device", help="such as cpu or cuda")

    add = parser.add_argument_group("windows").add_argument
    add("--horizons", type=horizons, metavar="N,N", help="bars ahead (default: 1,5,16,32,64)")
    add("--quantiles", type=quantiles, metavar="LIST", help="levels besides the deciles and the tails")
    add("--start", metavar="TIME", help="the earliest origin")
    add("--end", metavar="TIME", help="the last bar that a target may use")
    add("--windows", type=int, metavar="N", help="the most windows to forecast (default: 1000)")
    add("--min-history", type=int, metavar="N", help="prices needed up to an origin (default: 97)")
    add(
        "--as-of",
        choices=["close", "open"],
        help="news is known until the origin's close, or until 30 minutes before the next session, and then "
        "no trade is made at an earlier price (default: close)",
    )
    add(
        "--news-within",
        type=int,
        metavar="BARS",
        help="take only origins with news this recent; 0 means since the close, with --as-of open",
    )
    add("--events-within", type=int, metavar="BARS", help="take only origins with an event this soon")
    add("--seed", type=int, help="for the choice of series and for sampling (default: 0)")
    add("--allow-in-sample", action="store_true", help="keep dates that a model learned from, and say so")

    add = parser.add_argument_group("portfolios").add_argument
    add("--rebalance", type=int, metavar="BARS", help="bars between trades (default: the shortest horizon)")
    add("--cost", type=float, metavar="BPS", help="basis points of the value traded (default: 5)")
    add("--risk-free", type=float, metavar="PERCENT", help="the yearly rate on cash (default: 0)")
    add_history_arguments(parser)
    add_reading_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from dualcast.evaluate import backtest
    from dualcast.evaluate.models import DEFAULT
    from dualcast.evaluate.panel import Settings
    from dualcast.evaluate.walk import FILES, RISK_FILE

    options = {f.name: value for f in fields(Settings) if (value := getattr(args, f.name)) is not None}
    outputs = [Path(args.output, name) for name in (*FILES, RISK_FILE)]
    refuse_overwrite(outputs, [*args.prices, args.news, args.events, args.holidays, weights_file(args)])
    sys.path.append(os.getcwd())  # for module:attribute
    reading = load_prices(args, args.end)
    reading.warn_of_empty_series()
    result = backtest(
        reading.frame,
        args.model or DEFAULT,
        news=load_news(args),
        events=load_events(args),
        holidays=args.holidays,
        weights=load_weights(args),
        output=args.output,
        device=args.device,
        **options,
    )
    if int(os.environ.get("RANK", 0)) == 0:
        show(str(result))
    logging.getLogger("dualcast").info("Wrote %s", ", ".join(str(path) for path in outputs if path.exists()))
    return 0
