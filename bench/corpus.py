"""Price files under dualcast-mini's own split, for the ablations."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dualcast import read_events, read_prices
from dualcast.model.checkpoint import Checkpoint
from dualcast.train.corpus import Corpus
from dualcast.train.recipe import load_recipe


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", nargs="+", type=Path, required=True, help="as for dualcast train")
    parser.add_argument("--exclude", nargs="+", default=[], help="series that are not trained on")


def corpus_of_mini(paths: Sequence[Path], exclude: Sequence[str], events: Path | None = None) -> Corpus:
    seen, recipe = Checkpoint.load().config.provenance, load_recipe("mini")
    dates = {"train_end": seen.train_end, "validation_end": seen.validation_end}
    prices = {path.name: read_prices(path) for path in paths}
    scheduled = None if events is None else dict.fromkeys(prices, read_events(events))
    return Corpus(
        prices, replace(recipe.data, **dates, exclude=tuple(exclude)), recipe.model.sampling, scheduled
    )
