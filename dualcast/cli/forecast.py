"""`dualcast forecast`: price files in, a table, a summary or a fan chart out."""

import argparse
import logging
import sys
from typing import Any

from dualcast.cli.reading import add_reading_arguments, load_news, price_options, refuse_overwrite, show
from dualcast.grammar import DECILES, MAX_HORIZON

SOME_FAILED = 3
"""The exit status when the output is written but lacks some series."""

_MOST_QUANTILES = 999

log = logging.getLogger("dualcast")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"Exit status: 0 done, 1 error, 2 wrong usage, {SOME_FAILED} some series were not forecast."
    )
    add = parser.add_argument
    add(
        "prices",
        nargs="+",
        metavar="PRICES",
        help="CSV, TSV, xlsx, Parquet or JSON files, or a folder of them",
    )
    add("--news", metavar="FILE", help="headlines; only those public before the origin are used")
    add("--horizon", type=_horizon, default=32, help=f"bars to forecast, up to {MAX_HORIZON} (default: 32)")
    add("--origin", metavar="TIME", help="the last bar to see; a date means its close (default: the newest)")
    add(
        "--mode",
        choices=["auto", "fast", "slow"],
        default="auto",
        help="fast reads prices only; slow, news too",
    )
    add(
        "--decode",
        choices=["sample", "greedy"],
        default="sample",
        help="greedy gives the paper's single path",
    )
    add(
        "--quantiles",
        type=_levels,
        default=DECILES,
        metavar="LIST",
        help="like 0.1,0.5,0.9 (default: deciles)",
    )
    add("--model", metavar="DIR", help="a checkpoint's folder or Hub id (default: the bundled dualcast-mini)")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--precision", choices=["auto", "int8", "full"], default="auto", help="of the backbone's weights")
    add("--seed", type=_seed, default=0, help="of the sampled paths (default: 0)")
    add("--output", "-o", metavar="FILE", help="write .csv, .parquet or .json; without it, a pipe gets CSV")
    add("--plot", metavar="FILE", help="write a fan chart as .png, .svg or .pdf")
    add_reading_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from dualcast import data

    # Everything that can be refused is refused before the model loads.
    if args.output is not None:
        data.check_output(args.output)
    if args.plot is not None:
        data.check_output(args.plot, data.CHART_SUFFIXES)
    refuse_overwrite([args.output, args.plot], [*args.prices, args.news])
    reading = data.scan_prices(args.prices, **price_options(args))
    reading.log()
    news = load_news(args)
    data.check_forecastable(reading.frame, args.origin, args.calendar)

    from dualcast.pipeline import DualCast

    model = DualCast.from_pretrained(args.model, device=args.device, precision=args.precision)
    forecast = model.forecast(
        reading.frame,
        horizon=args.horizon,
        news=news,
        origin=args.origin,
        mode=args.mode,
        decode=args.decode,
        quantiles=args.quantiles,
        seed=args.seed,
        calendar=args.calendar,
        progress=True,
    )
    failures = forecast.failures | dict.fromkeys(reading.empty_series, "it has no prices")
    for item_id, reason in failures.items():
        log.warning("not forecast: %s: %s", data.terminal_text(item_id), reason)

    if args.output is not None:
        forecast.save(args.output)
        log.info("wrote %s", args.output)
    if args.plot is not None:
        forecast.plot(args.plot)
        log.info("wrote %s", args.plot)
    if sys.stdout.isatty():
        show(forecast.summary())
    elif args.output is None:
        pipe: Any = getattr(sys.stdout, "buffer", sys.stdout)
        data.write_csv(forecast.to_frame(), pipe)
    return SOME_FAILED if failures else 0


def _horizon(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= MAX_HORIZON):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {MAX_HORIZON}")
    return int(text)


def _seed(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**63):
        raise argparse.ArgumentTypeError("must be a whole number from 0 to 2**63 - 1")
    return int(text)


def _levels(text: str) -> tuple[float, ...]:
    try:
        levels = sorted({float(word) for word in text.replace(",", " ").split()})
    except ValueError:
        levels = []
    if not (0 < len(levels) <= _MOST_QUANTILES and all(0 < level < 1 for level in levels)):
        raise argparse.ArgumentTypeError(
            f"must be up to {_MOST_QUANTILES} numbers between 0 and 1, like 0.1,0.9"
        )
    return tuple(levels)
