"""`dualcast train`: a recipe and price files in, a model folder out."""

import argparse
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from dualcast.cli.reading import add_reading_arguments, price_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help="mini, or a TOML file of your own")
    add("--data", nargs="+", required=True, metavar="PATH", help="price files or folders; each is one set")
    add("--output", required=True, metavar="DIR", help="a new folder for the model")
    add("--stage", choices=["tokenizer", "fast"], help="stop after the tokenizer, or go on from it")
    add("--resume", action="store_true", help="go on with the unfinished run in DIR")
    day: dict[str, Any] = {"type": date.fromisoformat, "metavar": "YYYY-MM-DD"}
    add("--train-end", **day, help="last training day (default: all but the last 15%% of the days)")
    add("--validation-end", **day, help="last validation day; later prices are not used")
    add("--exclude", nargs="+", default=[], metavar="ID", help="series to leave out; * matches any text")
    add_reading_arguments(parser, news=False)


def run(args: argparse.Namespace) -> int:
    from dualcast.data import read_prices
    from dualcast.train.recipe import load_recipe

    recipe = load_recipe(args.recipe)
    days = {name: day.isoformat() for name in ("train_end", "validation_end") if (day := getattr(args, name))}
    recipe = replace(recipe, data=replace(recipe.data, **days, exclude=(*recipe.data.exclude, *args.exclude)))
    paths = list(dict.fromkeys(Path(path).expanduser().resolve() for path in args.data))
    names = [path.name for path in paths]
    data = {
        name if names.count(name) == 1 else str(path): read_prices(path, **price_options(args))
        for name, path in zip(names, paths, strict=True)
    }

    from dualcast.train.run import train

    train(recipe, data, Path(args.output).expanduser(), stage=args.stage, resume=args.resume)
    return 0
