"""`dualcast reproduce`: the paper's experiments on a model and some sets of prices, as one report."""

import argparse
import logging
from pathlib import Path

from dualcast.cli.reading import add_reading_arguments, show
from dualcast.cli.train import read_sets
from dualcast.grammar import JUMPS, PRECISIONS
from dualcast.ops.backends import needs_torch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default="dualcast-mini-paper", help="one whose slow path writes (default: %(default)s)")
    about = "price files or folders; each is one set. News in a folder is used"
    add("--data", nargs="+", required=True, metavar="PATH", help=about)
    add("--news", metavar="FILE", help="news for every set, in place of any in their folders")
    add("--output", required=True, metavar="DIR", help="where results go; an interrupted run there resumes")
    about = (
        "other models, as backtest's --model takes them (default: chronos-2 and timesfm-2.5, if installed)"
    )
    add("--peers", nargs="*", metavar="SPEC", help=about)
    add("--windows", type=int, default=200, metavar="N", help="the most in each set (default: %(default)s)")
    add("--start", metavar="TIME", help="the earliest origin")
    add("--end", metavar="TIME", help="the last bar that a target may use")
    add("--allow-in-sample", action="store_true", help="keep dates that the model learned from, and say so")
    add("--jumps", choices=JUMPS, help="at a jump like a split, adjust the earlier prices or keep it as real")
    add("--seed", type=int, default=0, help="for the choice of series and for sampling (default: 0)")
    add("--device", help="such as cpu or cuda")
    add("--precision", choices=PRECISIONS, default="auto", help="of the backbone (default: the model's own)")
    add("--backbone", metavar="DIR", help="a copy of the backbone's weights")
    add_reading_arguments(parser)


@needs_torch("dualcast reproduce")
def run(args: argparse.Namespace) -> int:
    from dualcast.evaluate.report.paper import findings
    from dualcast.evaluate.reproduce import FILES, reproduce
    from dualcast.pipeline.loading import load_model

    output, model = (
        Path(args.output).expanduser(),
        load_model(args.model, device=args.device, precision=args.precision, backbone=args.backbone),
    )
    names = "peers", "windows", "start", "end", "allow_in_sample", "calendar", "jumps", "seed", "device"
    results = reproduce(model, *read_sets(args), output, **{name: getattr(args, name) for name in names})
    show(str(findings(results)))
    logging.getLogger("dualcast").info("Wrote %s", ", ".join(str(output / name) for name in FILES))
    return 0
