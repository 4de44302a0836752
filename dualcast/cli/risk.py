"""`dualcast risk`: value at risk, expected shortfall and volatility, of each series and of a portfolio."""

import argparse
import logging

from dualcast.cli.forecast import (
    EXIT_STATUS,
    add_forecast_arguments,
    add_prices_argument,
    deliver,
    prepare,
    status_of,
    whole_steps,
)
from dualcast.cli.reading import add_weights_argument
from dualcast.grammar import RISK_LEVELS

_PATHS, _IN_THE_TAIL, _MOST_CELLS = 4096, 40, 2**23
"""The default paths leave 40 beyond the 99% level. Series times paths stay within the last, if they can."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = EXIT_STATUS
    add = parser.add_argument
    add_prices_argument(parser)
    add_weights_argument(parser)
    add("--levels", type=_levels, default=RISK_LEVELS, metavar="LIST", help="(default: 0.975,0.99)")
    add("--steps", type=_steps, default=(1, 10), metavar="LIST", help="bars ahead (default: 1,10)")
    add("--output", "-o", metavar="FILE", help="write .csv, .parquet or .json")
    add("--plot", metavar="FILE", help="write the portfolio's fan and each position's share of its ES")
    add_forecast_arguments(parser, paths=f"{_PATHS}, or more for a level beyond 0.99")


def run(args: argparse.Namespace) -> int:
    raise NotImplementedError
