"""The options and checks shared by the commands that read files of prices, news and events."""

from __future__ import annotations

import argparse
import logging
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dualcast import words
from dualcast.errors import InputError
from dualcast.grammar import JUMPS, UNPRICED

if TYPE_CHECKING:
    import pandas as pd

    from dualcast.data.book import Book
    from dualcast.data.read.options import Reading

_COMMON: dict[str, dict[str, Any]] = {
    "time_column": {"metavar": "NAME", "help": "the column of dates or times; '' for none"},
    "id_column": {"metavar": "NAME", "help": "the column that tells series apart; '' for none"},
    "date_order": {"choices": ["dmy", "mdy", "ymd"], "help": "how to read a date like 01/02/2024"},
    "timezone": {"metavar": "ZONE", "help": "the zone of times that state none, such as Asia/Tokyo"},
    "delimiter": {"metavar": "CHAR", "type": lambda text: "\t" if text in ("tab", r"\t") else text},
    "quotes": {
        "choices": ["csv", "text"],
        "help": "whether quotation marks enclose values, or are just text",
    },
    "encoding": {"metavar": "NAME", "help": "such as gbk or shift_jis"},
    "sheet": {"metavar": "NAME", "help": "the sheet of a workbook"},
}
_PRICES: dict[str, dict[str, Any]] = {
    "price_column": {"metavar": "NAME", "help": "the column of prices"},
    "values": {"choices": ["returns", "log-returns", "percent-returns"], "help": "if they are not prices"},
    "wide": {"action": "store_true", "default": None, "help": "every column of numbers is a series"},
    **_COMMON,
    "decimal": {"choices": [".", ","], "metavar": "MARK", "help": "the decimal mark, '.' or ','"},
    "stamped": {"choices": ["start", "end"], "help": "which end of a bar its stamp marks"},
    "order": {
        "choices": ["stamps", "rows"],
        "help": "which to trust, where stamps contradict the rows' order",
    },
    "duplicates": {"choices": ["first", "last"], "help": "which of two prices at one time to keep"},
}
_NEWS: dict[str, dict[str, Any]] = {
    "text_column": {"metavar": "NAME", "help": "the column of text"},
    **_COMMON,
}
_WEIGHTS: dict[str, dict[str, Any]] = {
    "column": {"metavar": "NAME", "help": "the column of weights, values or counts"},
    **{name: _PRICES[name] for name in ("id_column", "decimal", "delimiter", "encoding", "sheet")},
}


def add_reading_arguments(parser: argparse.ArgumentParser, *, news: bool = True) -> None:
    """Add --calendar and the options for prices, and with `news` those for the file of --news."""
    group = parser.add_argument_group("reading prices (each is otherwise worked out from the file)")
    group.add_argument("--calendar", metavar="NAME", help="the market, such as XNYS, XSHG, 24/5 or 24/7")
    for name, settings in _PRICES.items():
        group.add_argument(_flag(name), **settings)
    if news:
        group = parser.add_argument_group("reading news")
        for name, settings in _NEWS.items():
            group.add_argument(_flag(f"news_{name}"), **settings)


def add_history_arguments(parser: argparse.ArgumentParser, *, holidays: bool = True) -> None:
    """Add --jumps and --events, and for a command that looks past the data, --holidays."""
    add = parser.add_argument_group("histories").add_argument
    add("--jumps", choices=JUMPS, help="at a jump like a split, adjust the earlier prices or keep it as real")
    add("--events", metavar="FILE", help="earnings and other scheduled dates")
    if holidays:
        add("--holidays", metavar="FILE", help="days of closure that the calendar lacks")
    group = parser.add_argument_group("reading events")
    for name, settings in _COMMON.items():
        group.add_argument(_flag(f"events_{name}"), **settings)


def add_weights_argument(parser: argparse.ArgumentParser) -> None:
    about = "a portfolio: ids with weights, percentages, values or share counts; or the word equal"
    parser.add_argument("--weights", metavar="FILE", help=about)
    add_book_arguments(parser)
    group = parser.add_argument_group("reading the portfolio")
    for name, settings in _WEIGHTS.items():
        group.add_argument(_flag(f"weights_{name}"), **settings)


def add_book_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("valuing the portfolio").add_argument
    add(
        "--base",
        metavar="CURRENCY",
        help="that of the results; rates like USDJPY are series among the prices",
    )
    add("--nav", type=words.amount, metavar="AMOUNT", help="the fund's value, like 5000000 or 5m")
    add("--unpriced", choices=UNPRICED, help="what to do about a position with no prices (default: error)")
    add(
        "--proxy",
        action="append",
        metavar="ID=SERIES",
        help="let a series stand in for a position; SERIES alone stands in for all that have no prices",
    )


def book_terms(args: argparse.Namespace) -> dict[str, Any]:
    """Keywords for `Book.on_terms`."""
    proxies = words.proxies(args.proxy or ())
    return {"base": args.base, "nav": args.nav, "unpriced": args.unpriced, "proxies": proxies or None}


def price_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keywords for `read_prices`."""
    return {name: value for name in _PRICES if (value := getattr(args, name)) is not None}


def news_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keywords for `read_news`."""
    return {name: value for name in _NEWS if (value := getattr(args, f"news_{name}")) is not None}


def load_prices(args: argparse.Namespace, until: str | None = None) -> Reading:
    """The PRICES, with a note of what was left out."""
    from dualcast.data import scan_prices
    from dualcast.display import terminal_text

    reading = scan_prices(args.prices, until=until, **price_options(args))
    reading.log()
    for kind, label in {kind: label for label, kind in reading.passed_over.items()}.items():
        if getattr(args, kind, None) is None:
            note = (
                f"{terminal_text(label, 200)} holds {kind}, which a forecast uses only if given with --{kind}"
            )
            logging.getLogger("dualcast").info("%s", note)
    return reading


def load_news(args: argparse.Namespace, folder: Path | None = None) -> pd.DataFrame | None:
    """The news in `folder`, or else the file of --news, if any."""
    from dualcast.data import scan_news

    source = folder or args.news
    return None if source is None else _load("news", lambda: scan_news(source, **news_options(args)))


def load_events(args: argparse.Namespace) -> pd.DataFrame | None:
    from dualcast.data import scan_events

    if args.events is None:
        return None
    options = {name: getattr(args, f"events_{name}") for name in _COMMON}
    return _load("events", lambda: scan_events(args.events, calendar=args.calendar, **options))


def load_weights(args: argparse.Namespace, file: str | None = None) -> Book | None:
    """That of --weights, or another file on the same terms."""
    from dualcast.data.read.options import with_own_options
    from dualcast.data.read.weights import as_book, scan_weights

    terms, file = book_terms(args), file or args.weights
    if file is None:
        if any(own is not None for own in terms.values()):
            raise InputError(
                "--base, --nav, --unpriced and --proxy concern a portfolio, so they need --weights"
            )
        return None
    if file == "equal":
        return as_book(file, **terms)
    options = {name: getattr(args, f"weights_{name}") for name in _WEIGHTS}
    book = with_own_options("weights", lambda: scan_weights(file, **options))
    return book.log().on_terms(**terms)


def weights_file(args: argparse.Namespace) -> str | None:
    return None if args.weights == "equal" else args.weights


def _load(kind: str, scan: Callable[[], Reading]) -> pd.DataFrame:
    from dualcast.data.read.options import with_own_options

    return with_own_options(kind, scan).log()


def refuse_overwrite(outputs: Iterable[str | Path | None], inputs: Iterable[str | Path | None]) -> None:
    """An output may not be an input under any name, nor a file in a folder of inputs."""
    from dualcast.data import files_in

    files = files_in([source for source in inputs if source is not None])
    for output in outputs:
        target = os.path.expanduser(output or "")
        if os.path.exists(target) and any(file.samefile(target) for file in files):
            raise InputError(f"cannot write {output}: it is one of the input files")


def show(text: str) -> None:
    """Print, spelling out what the terminal's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
