"""The planted-news check of the slow path: python -m bench.planted_check FOLDER.

It writes the simulated sets, trains on them with the ordinary command, and scores series and wordings that
training never saw. A run that was interrupted goes on.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from bench import planted
from dualcast import DualCast, backtest, read_news, read_prices
from dualcast.cli import main as command
from dualcast.distributed import ALONE
from dualcast.model.checkpoint import Checkpoint, holds_model
from dualcast.train.corpus import Corpus
from dualcast.train.recipe import DataConfig, Recipe, load_recipe
from dualcast.train.slow.network import ReaderNetwork
from dualcast.train.slow.reader import roll_out
from dualcast.train.slow.stored import store
from dualcast.train.slow.windows import NewsWindows


def train(folder: Path) -> None:
    """From the bundled fast path alone, so that the adapters know nothing but the planted news."""
    mini = Checkpoint.load()
    replace(mini, config=replace(mini.config, adapters=()), adapters={}).write(folder / "start")
    places = ["--from", folder / "start", "--data", folder / "train", "--output", folder / "model"]
    if status := command(
        ["train", "mini", *map(str, places), "--stage", "sft", "grpo", "--train-end", planted.TRAIN_END]
    ):
        raise SystemExit(status)


def held_out_rewards(model: DualCast, folder: Path) -> pd.DataFrame:
    """Each stage's mean rewards on the test series, with the same random numbers, and their difference."""
    recipe = load_recipe("mini")
    assert isinstance(recipe, Recipe)
    assert recipe.grpo
    corpus = Corpus({"test": read_prices(folder / "test")}, DataConfig(train_end=planted.VALIDATION_END))
    windows = NewsWindows(corpus, {"test": read_news(folder / "test")}, 1, None)
    stored = store(model, windows, windows.validation, folder / "held-out", 0, ALONE)
    assert stored is not None
    earned = {}
    for stage, (reader, _) in model.checkpoint.adapters.items():
        signals, random = stored.read_all(ReaderNetwork.of(reader))[0], np.random.default_rng(0)
        rewards = roll_out(stored, np.arange(len(stored)), signals, recipe.grpo, random)[2]
        earned[stage] = pd.DataFrame({name: own.mean(1) for name, own in rewards._asdict().items()})
    gain = earned["grpo"] - earned["sft"]
    margin = 1.96 * gain.std() / np.sqrt(len(gain))
    return pd.DataFrame(
        {**{stage: own.mean() for stage, own in earned.items()}, "gain": gain.mean(), "±": margin}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--series", type=int, default=3200, help="in the test (default: %(default)s)")
    args = parser.parse_args()
    folder, truth = args.folder, planted.write_sets(args.folder, test=args.series)
    if not holds_model(folder / "model"):
        train(folder)
    model = DualCast.from_pretrained(folder / "model")
    models, test = [model.forecaster(), planted.Oracle(truth)], folder / "test"
    result = backtest(test, models, news=test, output=folder / "backtest", **planted.backtest_options())
    shares = planted.shares_of_oracle(result.scores, model.name)
    print(
        result,
        "\nShare of the oracle's gain",
        *(f"{k}: {v:+.1%}" for k, v in shares.items()),
        sep="\n",
        flush=True,
    )
    print("\nHeld-out rewards", held_out_rewards(model, folder).round(4), sep="\n")


if __name__ == "__main__":
    main()
