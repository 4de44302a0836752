"""`dualcast tokenizer`: fit a tokenizer on price files, encode prices, and report on its codewords."""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dualcast.cli.reading import add_reading_arguments, price_options, refuse_overwrite, show
from dualcast.errors import InputError
from dualcast.grammar import JUMPS, PATCH, TOKEN_TYPES

if TYPE_CHECKING:
    import pandas as pd

    from dualcast.tokenizer import Tokenizer
    from dualcast.tokenizer.prices import Patches

_SETTINGS: dict[str, dict[str, Any]] = {
    "codes": {"type": int, "help": "the size of each vocabulary, a power of two (default: 1024)"},
    "steps": {"type": int, "help": "the fewest steps of 4,096 patches (default: 4000)"},
    "reservoir": {"type": int, "default": 2**22, "help": "the most patches held (default: %(default)s)"},
    "candidates": {"type": int, "help": "first codewords tried in encoding; the paper has 1 (default: 8)"},
    "afe": {"action": argparse.BooleanOptionalAction, "help": "even out the codewords' loads (default: yes)"},
    "afe_low": {
        "type": float,
        "default": 1.0,
        "help": "the load below which a codeword may move (default: 1)",
    },
    "afe_high": {"type": float, "help": "the load above which a codeword is split (default: 2)"},
    "seed": {"type": int},
}
_ROW_GROUP = 2**18

log = logging.getLogger("dualcast")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    jobs = parser.add_subparsers(dest="job", metavar="JOB", required=True)

    def job(name: str, summary: str, stride: int) -> Any:
        own = jobs.add_parser(name, help=summary, description=summary.capitalize())
        add = own.add_argument
        add("prices", nargs="+", metavar="PRICES", help="files or folders")
        if name != "fit":
            about = "a tokenizer's folder, or a model's folder or name (default: %(default)s)"
            add("--tokenizer", default="dualcast-mini", metavar="DIR", help=about)
        add("--start", type=date.fromisoformat, metavar="YYYY-MM-DD", help="the first day to use")
        add("--end", type=date.fromisoformat, metavar="YYYY-MM-DD", help="the last day to use")
        add("--stride", type=int, default=stride, help="bars from patch to patch (default: %(default)s)")
        add("--jumps", choices=JUMPS, help="at a jump like a split (default: no patch spans it)")
        add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
        add_reading_arguments(own, news=False)
        return add

    add = job("fit", "fit a tokenizer and save it", 1)
    add("-o", "--output", required=True, metavar="DIR", help="a new folder")
    for name, settings in _SETTINGS.items():
        add("--" + name.replace("_", "-"), **settings)
    add = job("encode", "write each patch's four tokens", PATCH)
    add("-o", "--output", required=True, metavar="FILE", help="a .parquet file")
    add = job("report", "show the error and the codewords' loads, on prices that were held out", 1)
    add("-o", "--output", metavar="FILE", help="write the table as .csv, .parquet or .json")
    add("--plot", metavar="FILE", help="write a chart of the loads as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    from dualcast.tokenizer import patches_of, stream_prices

    outputs = [own for own in (args.output, getattr(args, "plot", None)) if own is not None]
    refuse_overwrite(outputs, args.prices)
    frames = stream_prices(args.prices, **price_options(args))
    patches = patches_of(frames, args.stride, start=args.start, end=args.end, jumps=args.jumps)
    {"fit": _fit, "encode": _encode, "report": _report}[args.job](args, patches)
    for output in outputs:
        log.info("wrote %s", output)
    return 0


def _fit(args: argparse.Namespace, patches: Iterator[Patches]) -> None:
    from dualcast.files import atomic_path
    from dualcast.model.backbone import pick_device
    from dualcast.tokenizer import Tokenizer, TokenizerConfig

    config = TokenizerConfig(**{name: own for name in _SETTINGS if (own := getattr(args, name)) is not None})
    folder = Path(args.output).expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{args.output} is not an empty folder; name a new one")
    options: dict[str, Any] = {"device": pick_device(args.device), "progress": sys.stderr.isatty()}
    with atomic_path(folder) as scratch:
        Tokenizer.fit((own.returns for own in patches), config, **options).save(scratch)


def _encode(args: argparse.Namespace, patches: Iterator[Patches]) -> None:
    from dualcast.results.saving import check_output, write_parts

    check_output(args.output, [".parquet"])
    tokenizer = _load(args)
    write_parts(_token_frames(tokenizer, _watched(tokenizer, patches)), args.output)


def _token_frames(tokenizer: Tokenizer, patches: Iterator[Patches]) -> Iterator[pd.DataFrame]:
    """Many series in each, since a frame becomes a row group."""
    import pandas as pd

    frames: list[pd.DataFrame] = []
    rows, kind = 0, None
    for item_id, ends, returns in patches:
        if kind is not None and ends.dtype != kind:
            if not (hasattr(kind, "tz") and hasattr(ends.dtype, "tz")):
                raise InputError("the files mix kinds of stamps, such as dates and times; encode them apart")
            ends = ends.astype(kind)
        tokens = dict(zip(TOKEN_TYPES, tokenizer.operator().encode(returns).astype("int32").T, strict=True))
        frames.append(pd.DataFrame({"item_id": item_id, "timestamp": ends, **tokens}))
        rows, kind = rows + len(ends), ends.dtype
        if rows >= _ROW_GROUP:
            yield pd.concat(frames)
            frames, rows = [], 0
    if frames:
        yield pd.concat(frames)


def _report(args: argparse.Namespace, patches: Iterator[Patches]) -> None:
    import pandas as pd

    from dualcast.results.chart import save_chart
    from dualcast.results.saving import CHART_SUFFIXES, TABLE_SUFFIXES, check_output, write_table
    from dualcast.tokenizer import load_chart

    for path, suffixes in (args.output, TABLE_SUFFIXES), (args.plot, CHART_SUFFIXES):
        if path is not None:
            check_output(path, suffixes)
    tokenizer = _load(args)
    report = tokenizer.report(own.returns for own in _watched(tokenizer, patches))
    show(str(report))
    if args.output is not None:
        figures = {name: getattr(report, name) for name in ("error", "active", "peak_load", "patches")}
        write_table(pd.DataFrame({"token": TOKEN_TYPES, **figures}), args.output)
    if args.plot is not None:
        save_chart(load_chart({Path(args.tokenizer).name: report}), args.plot)


def _load(args: argparse.Namespace) -> Tokenizer:
    from dualcast.model.backbone import pick_device
    from dualcast.model.checkpoint import locate
    from dualcast.tokenizer import Tokenizer

    return Tokenizer.load(locate(args.tokenizer)).to(pick_device(args.device))


def _watched(tokenizer: Tokenizer, patches: Iterator[Patches]) -> Iterator[Patches]:
    """The same patches, and a warning if the summary tokens miss many of their volatilities."""
    import numpy as np

    codec, missed, total = tokenizer.operator(), 0.0, 0
    for own in patches:
        sample = own.returns[:: 1 + len(own.returns) // 64]
        given, decoded = (
            np.log(np.square(values).mean(1) + 1e-10) / 2
            for values in (sample, codec.decode(codec.encode(sample)))
        )
        missed += len(own.returns) * np.mean(abs(decoded - given) > np.log(1.5))
        total += len(own.returns)
        yield own
    if missed > 0.02 * total:
        log.warning(
            "%s",
            f"the tokens miss the volatility of {missed / total:.0%} of the patches by 1.5 x or more. "
            "`dualcast tokenizer fit` makes a tokenizer that suits such prices",
        )
