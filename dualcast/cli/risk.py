"""`dualcast risk`: value at risk, expected shortfall and volatility, of each series and of a portfolio."""

import argparse
import sys

from dualcast.cli import forecast as command
from dualcast.cli import rolling
from dualcast.cli.reading import add_weights_argument, load_weights, show, weights_file
from dualcast.grammar import RISK_LEVELS, RISK_PATHS, RISK_STEPS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_weights_argument(parser)
    add("--levels", type=_levels, default=RISK_LEVELS, metavar="LIST", help="(default: 0.975,0.99)")
    add("--steps", type=_steps, default=RISK_STEPS, metavar="LIST", help="bars ahead (default: 1,10)")
    add("--plot", metavar="FILE", help="write the portfolio's fan and each position's share of its ES")
    command.add_shared_arguments(parser, f"{RISK_PATHS}, and more for a level beyond 0.99")


def run(args: argparse.Namespace) -> int:
    from dualcast.forecaster import check_risk_levels, risk_paths

    levels = check_risk_levels(args.levels)
    inputs = command.read_inputs(args, weights_file(args))
    if (book := load_weights(args)) is not None:
        book.needs(inputs.reading.frame["item_id"].unique().tolist(), inputs.unpriced)
    model = command.load(args)
    if args.paths is None and model.kind == "DualCast":
        args.paths = risk_paths(levels)
    if args.start is not None:
        return rolling.run_risk(args, model, inputs, book, levels.tolist(), args.steps)
    forecast, status = command.make_forecast(args, model, inputs, max(args.steps))
    risk = forecast.risk_report(book, levels.tolist(), args.steps)
    command.deliver(args, risk)
    if args.output is not None and not sys.stdout.isatty():
        show(risk.summary())
    return status


def _steps(text: str) -> list[int]:
    return [command.bars_ahead(word) for word in text.replace(",", " ").split() or [""]]


def _levels(text: str) -> list[float]:
    """0.99, 99 and 99% are one level."""
    try:
        levels = [float(word.removesuffix("%")) for word in text.replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError("must be numbers like 0.975,0.99") from None
    return [round(level / 100, 12) if level > 50 else level for level in levels]
