"""The `dualcast` command.

Each subcommand is a module with `add_arguments(parser)` and `run(args) -> int`. Those modules import
torch and pandas inside `run`, so that `--help` answers at once.
"""

import argparse
import errno
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from dualcast import __version__
from dualcast.errors import DualcastError

COMMANDS = {
    "forecast": "forecast prices from a file",
    "risk": "show VaR and expected shortfall, for each series and for a portfolio",
    "backtest": "test whether a model beats the baselines on your data",
    "serve": "answer forecasts over HTTP, with a page to try them",
    "train": "train a model from a recipe",
    "reproduce": "run the paper's experiments on a model, with controls, and write one report",
    "tokenizer": "fit a tokenizer on price files, encode prices, and report on its codewords",
    "bench": "time the operators beside their references and peers, and check that they agree",
    "inspect": "show what is read from a file, and what is dropped",
    "info": "show versions, the device and each operator's back end",
    "demo": "forecast three simulated shares, show a portfolio's risk, and save a chart",
}


def build_parser(command: str | None) -> argparse.ArgumentParser:
    """The parser, with the options of `command` alone."""
    parser = argparse.ArgumentParser(
        prog="dualcast", description="Calibrated price forecasts from a frozen language model."
    )
    parser.add_argument("--version", action="version", version=f"dualcast {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary.capitalize()[0] + summary[1:])
        if name == command:
            module = import_module(f"dualcast.cli.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    notes = logging.StreamHandler(sys.stderr)
    logger = logging.getLogger("dualcast")
    logger.addHandler(notes)
    logger.setLevel(logging.INFO)
    try:
        return _run(words)
    except DualcastError as error:
        print("dualcast: error:", " ".join(str(error).split()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("dualcast: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        return 141  # the reader (`| head`) has gone
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
            raise
        print(
            f"dualcast: error: cannot write {error.filename or 'the output'}: {error.strerror}",
            file=sys.stderr,
        )
        return 1
    finally:
        logger.removeHandler(notes)


def _run(words: list[str]) -> int:
    try:
        args = build_parser(words[0] if words else None).parse_args(words)
        return int(args.run(args))
    finally:
        try:
            print(end="", flush=True)
        except OSError:
            # Python would flush again as it exits, and complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise
