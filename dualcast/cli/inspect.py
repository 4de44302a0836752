"""`dualcast inspect`: what is read from a file, and what is dropped."""

import argparse

from dualcast.cli.reading import add_reading_arguments, price_options, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="files of prices or of news, or a folder")
    parser.add_argument(
        "--kind", choices=["prices", "news"], help="what the files hold (default: by their columns)"
    )
    parser.add_argument("--text-column", metavar="NAME", help="the column of text, in news")
    parser.add_argument("--all", action="store_true", help="list every file and series, not only the first")
    add_reading_arguments(parser, news=False)


def run(args: argparse.Namespace) -> int:
    from dualcast.data import scan_news, scan_prices
    from dualcast.data.read.describe import describe_news, describe_prices
    from dualcast.data.read.tables import kinds_in

    options = price_options(args) | {"text_column": args.text_column}
    told = args.kind or ("news" if args.text_column else "prices" if args.price_column else None)
    kinds = {file: {told} if told else kinds_in(file, **options) for file in args.files}
    prices, news = ([file for file in kinds if kind in kinds[file]] for kind in ("prices", "news"))
    most = None if args.all else 20
    if prices:
        show(describe_prices(scan_prices(prices, **options), args.calendar, most))
    if news:
        # Beside prices, the options are theirs.
        show(describe_news(scan_news(news, **({} if prices else options)), most))
    return 0
