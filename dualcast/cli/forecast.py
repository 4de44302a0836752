"""`dualcast forecast`: price files in, a table, a summary or a fan chart out."""

import argparse
import logging
import sys
from typing import Any

from dualcast.cli.reading import (
    add_history_arguments,
    add_reading_arguments,
    load_events,
    load_news,
    load_prices,
    refuse_overwrite,
    show,
)
from dualcast.errors import InputError
from dualcast.grammar import DECILES, MAX_HORIZON, PRECISIONS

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
        help="auto revises the series that have recent news; slow, all; fast, none",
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
    add("--precision", choices=PRECISIONS, default="auto", help="of the backbone's weights")
    add("--backbone", metavar="DIR", help="a copy of the backbone's weights, if not where the model says")
    add(
        "--explain",
        action="store_true",
        help="for FTS-Text-MoE: the effect of each text, and each expert's use",
    )
    add("--seed", type=_seed, default=0, help="of the sampled paths (default: 0)")
    add(
        "--paths",
        type=int,
        metavar="N",
        help="behind the quantiles; more resolve further tails (default: 1024)",
    )
    add("--output", "-o", metavar="FILE", help="write .csv, .parquet or .json; without it, a pipe gets CSV")
    add("--plot", metavar="FILE", help="write a fan chart as .png, .svg or .pdf")
    add_history_arguments(parser)
    add_reading_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from dualcast import data
    from dualcast.display import terminal_text
    from dualcast.results.saving import CHART_SUFFIXES, check_output, write_csv

    # Everything that can be refused is refused before the model loads.
    if args.output is not None:
        check_output(args.output)
    if args.plot is not None:
        check_output(args.plot, CHART_SUFFIXES)
    refuse_overwrite([args.output, args.plot], [*args.prices, args.news, args.events, args.holidays])
    reading = load_prices(args)
    news, events = load_news(args), load_events(args)
    holidays = None if args.holidays is None else data.as_holidays(args.holidays)
    data.check_forecastable(reading.frame, args.origin, args.calendar)

    from dualcast.pipeline.loading import load_model

    model = load_model(args.model, device=args.device, precision=args.precision, backbone=args.backbone)
    seen = {"news": news, "origin": args.origin, "calendar": args.calendar}
    seen |= {"events": events, "holidays": holidays, "jumps": args.jumps}
    explain = getattr(model, "explain", None)
    if args.explain and explain is None:
        raise InputError("--explain is for FTS-Text-MoE; DualCast shows its revisions without being asked")
    settings = {"mode": args.mode, "decode": args.decode, "seed": args.seed, "paths": args.paths}
    forecast = model.forecast(reading.frame, args.horizon, quantiles=args.quantiles, **seen, **settings)
    failures = forecast.failures | dict.fromkeys(reading.empty_series, "it has no prices")
    for item_id, reason in failures.items():
        log.warning("not forecast: %s: %s", terminal_text(item_id), reason)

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
        write_csv(forecast.to_frame(), pipe)
    if forecast.revisions and not sys.stdout.isatty():
        log.info(
            "the slow path ran on %d series and moved %d; a terminal, a chart or JSON output shows how",
            len(forecast.revisions),
            sum(revision.moved for revision in forecast.revisions.values()),
        )
    if args.explain and explain:
        read = seen | {"news": None if args.mode == "fast" else news}
        explanation = str(explain(reading.frame, args.horizon, **read))
        if sys.stdout.isatty() or args.output is not None:
            show("\n" * sys.stdout.isatty() + explanation)
        else:  # The pipe holds the CSV.
            log.info("%s", explanation)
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
