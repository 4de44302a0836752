"""`--given`: a forecast or a risk report conditional on some series' moves."""

from __future__ import annotations

import argparse
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dualcast.results.forecast import Forecast

_MOVE = re.compile(r"[\s,;]*(\S.*?)\s*=\s*([-+]?\d*[.,]?\d+)\s*(%?)(?=[\s,;]|$)[\s,;]*")


def add_given(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("supposing a move").add_argument
    add(
        "--given",
        type=by_id,
        action="extend",
        metavar="ID=RETURN",
        help="like SPY=-10%%, or several: SPY=-10%%,TLT=+2%%. All figures are conditional on them",
    )
    add("--given-step", type=int, default=1, metavar="N", help="by which they have happened (default: 1)")


def apply_given(forecast: Forecast, args: argparse.Namespace) -> Forecast:
    return forecast.given(dict(args.given), args.given_step) if args.given else forecast


def by_id(text: str) -> list[tuple[str, float]]:
    text = text.replace("\N{MINUS SIGN}", "-")
    if _MOVE.sub("", text) or not text:
        raise argparse.ArgumentTypeError("must be an id and a percentage, like SPY=-10%")
    moves = []
    for item_id, digits, percent in _MOVE.findall(text):
        number = float(digits.replace(",", "."))
        if not percent and abs(number) >= 1:
            raise argparse.ArgumentTypeError(
                f"{digits} may be a percentage or a price; write a return with %"
            )
        moves.append((item_id, number / 100 if percent else number))
    return moves
