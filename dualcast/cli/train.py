"""`dualcast train`: a recipe and files of prices and news in, a model folder out."""

from __future__ import annotations

import argparse
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dualcast.cli.reading import (
    add_history_arguments,
    add_reading_arguments,
    load_events,
    load_news,
    price_options,
    show,
)
from dualcast.errors import InputError
from dualcast.grammar import STAGES
from dualcast.ops.backends import needs_torch

if TYPE_CHECKING:
    import pandas as pd

    Sets = dict[str, pd.DataFrame]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "recipe",
        nargs="?",
        metavar="RECIPE",
        help="mini, mini-paper, mini-0.1, qwen3-8b, qwen3-8b-fast, qwen3-8b-paper, moe-mini, moe-mini-open, "
        "moe-113m or a TOML file (with --from: its backbone's)",
    )
    add(
        "--data",
        nargs="+",
        metavar="PATH",
        help="price files or folders; each is one set. News in a folder is used",
    )
    add("--news", metavar="FILE", help="news for every set, in place of any in their folders")
    add(
        "--as-of",
        choices=["close", "open"],
        help="windows know the news until their last bar's end, or until 30 minutes before the next session "
        "(default: the recipe's)",
    )
    add("--output", metavar="DIR", help="a new folder for the model")
    add("--from", dest="start", metavar="CHECKPOINT", help="fine-tune dualcast-mini, a folder or a Hub id")
    add(
        "--stage",
        nargs="+",
        default=[],
        choices=STAGES,
        help="stop after the last of these, going on from what DIR holds; with --from, begin at the first",
    )
    add("--resume", action="store_true", help="go on with the unfinished run in DIR")
    add(
        "--dry-run",
        action="store_true",
        help="print the windows, parameters, memory and time, and save nothing",
    )
    add("--show-recipe", action="store_true", help="print the recipe's file, to copy and change")
    add("--backbone", metavar="DIR", help="a copy of the backbone's weights, or another Hub id")
    add("--bits", type=int, choices=[4, 8], help="quantise the backbone with bitsandbytes")
    day: dict[str, Any] = {"type": date.fromisoformat, "metavar": "YYYY-MM-DD"}
    add("--train-end", **day, help="last training day (default: all but the last 15%% of the days)")
    add("--validation-end", **day, help="last validation day; later prices are not used")
    add("--exclude", nargs="+", default=[], metavar="ID", help="series to leave out; * matches any text")
    add_history_arguments(parser, holidays=False)
    add_reading_arguments(parser)
    parser.set_defaults(misuse=parser.error)


@needs_torch("training")
def run(args: argparse.Namespace) -> int:
    if not (args.recipe or args.start):
        args.misuse("give a RECIPE, or --from CHECKPOINT")
    if not args.show_recipe and not (args.data and (args.output or args.dry_run)):
        args.misuse("the following arguments are required: " + ("--output" if args.data else "--data"))
    from dualcast.model.checkpoint import Checkpoint
    from dualcast.train.output import AlreadyFinished
    from dualcast.train.recipe import Recipe, load_recipe, recipe_for, recipe_path

    start = None if args.start is None else Checkpoint.load(args.start)
    name = recipe_for(start.config) if start and not args.recipe else args.recipe
    recipe = load_recipe(name)
    if args.show_recipe:
        show(recipe_path(name).read_text("utf-8-sig").rstrip())
        return 0
    split = {key: day.isoformat() for key in ("train_end", "validation_end") if (day := getattr(args, key))}
    split |= {
        "exclude": (*recipe.data.exclude, *args.exclude),
        "calendar": args.calendar or recipe.data.calendar,
        "jumps": args.jumps or recipe.data.jumps,
        "as_of": args.as_of or recipe.data.as_of,
    }
    recipe = replace(recipe, data=replace(recipe.data, **split))
    try:
        if isinstance(recipe, Recipe):
            _dualcast(args, recipe, start)
        else:
            _moe(args, recipe)
    except AlreadyFinished as finished:
        logging.getLogger("dualcast").info("%s", finished)
    return 0


def _dualcast(args: argparse.Namespace, recipe: Any, start: Any) -> None:
    from dualcast.model.backbone import pick_device, training_dtype
    from dualcast.train.duration import duration_of
    from dualcast.train.estimate import describe
    from dualcast.train.plan import make_plan
    from dualcast.train.run import train

    model = replace(recipe.model, bits=args.bits or recipe.model.bits)
    recipe = replace(recipe, model=model.on(args.backbone) if args.backbone else model)
    if start and args.backbone:
        start = replace(start, config=start.config.on(args.backbone))
    (data, news), events = read_sets(args), _events(args)
    if not args.dry_run:
        output = Path(args.output).expanduser()
        train(
            recipe, data, output, news=news, events=events, start=start, stages=args.stage, resume=args.resume
        )
    else:
        plan = make_plan(recipe, data, news, start, args.stage, events=events)
        dtype = training_dtype(pick_device(None), recipe.compute.bfloat16)
        _show_dry_run(partial(describe, plan, dtype))
        _show_dry_run(lambda _: duration_of(plan, news))


def _moe(args: argparse.Namespace, recipe: Any) -> None:
    from dualcast.train.moe.run import describe_moe, train_moe

    if args.start or args.stage or args.backbone or args.bits or args.events:
        raise InputError(
            "FTS-Text-MoE trains in one stage: leave out --from, --stage, --backbone, --bits and --events"
        )
    data, news = read_sets(args)
    if args.dry_run:
        _show_dry_run(partial(describe_moe, recipe, data, news))
    else:
        train_moe(recipe, data, news, Path(args.output).expanduser(), resume=args.resume)


def _show_dry_run(describe: Callable[[int], str]) -> None:
    """Once for all the processes of a job, which a dry run does not join."""
    if int(os.environ.get("RANK", 0)) == 0:
        show(describe(int(os.environ.get("WORLD_SIZE", 1))))


def _sets(args: argparse.Namespace) -> dict[str, Path]:
    paths = list(dict.fromkeys(Path(path).expanduser().resolve() for path in args.data))
    names = [path.name for path in paths]
    return {
        name if names.count(name) == 1 else str(path): path for name, path in zip(names, paths, strict=True)
    }


def _events(args: argparse.Namespace) -> Sets:
    events = load_events(args)
    return {} if events is None else dict.fromkeys(_sets(args), events)


def read_sets(args: argparse.Namespace) -> tuple[Sets, Sets]:
    """The prices of each set, and the news of those that have any."""
    from dualcast.data import read_prices
    from dualcast.data.read.tables import kinds_in

    sets = _sets(args)
    data = {name: read_prices(path, **price_options(args)) for name, path in sets.items()}
    if args.news is not None:
        return data, dict.fromkeys(sets, load_news(args))
    with_news = (
        name
        for name, path in sets.items()
        if path.is_dir() and "news" in kinds_in(path, **price_options(args))
    )
    return data, {name: load_news(args, sets[name]) for name in with_news}
