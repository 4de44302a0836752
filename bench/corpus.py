"""Price files under dualcast-mini's own split, for the ablations."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dualcast import read_prices
from dualcast.model.checkpoint import Checkpoint
from dualcast.train.corpus import Corpus
from dualcast.train.recipe import load_recipe


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", nargs="+", type=Path, required=True, help="as for dualcast train")
    parser.add_argument("--exclude", nargs="+", default=[], help="series that are not trained on")


def corpus_of_mini(paths: Sequence[Path], exclude: Sequence[str]) -> Corpus:
    seen = Checkpoint.load().config.provenance
    dates = {"train_end": seen.train_end, "validation_end": seen.validation_end}
    config = replace(load_recipe("mini").data, **dates, exclude=tuple(exclude))
    return Corpus({path.name: read_prices(path) for path in paths}, config)
