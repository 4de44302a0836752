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
from dualcast.train.slow.examples import Builder
from dualcast.train.slow.grpo import rewards, roll_out
from dualcast.train.slow.windows import NewsWindows

ROLLOUTS = 2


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
    recipe, reviser = load_recipe("mini"), model.slow
    assert isinstance(recipe, Recipe)
    assert recipe.grpo
    corpus = Corpus({"test": read_prices(folder / "test")}, DataConfig(train_end=planted.VALIDATION_END))
    windows = NewsWindows(corpus, {"test": read_news(folder / "test")}, 1, None)
    examples = Builder(model, windows, 0, ALONE, True).build(windows.validation, folder / "held-out")
    earned = {}
    for stage, (adapter, _) in model.checkpoint.adapters.items():
        groups = roll_out(reviser.writer(adapter), examples, ROLLOUTS, [0], ALONE)
        earned[stage] = pd.DataFrame(
            {k: v.mean(1) for k, v in rewards(reviser, recipe.grpo, examples, groups)._asdict().items()}
        )
    gain = earned["grpo"] - earned["sft"]
    margin = 1.96 * gain.std() / np.sqrt(len(gain))
    return pd.DataFrame(
        {**{stage: own.mean() for stage, own in earned.items()}, "gain": gain.mean(), "±": margin}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    truth = planted.write_sets(folder)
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
