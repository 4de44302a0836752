"""A whole training run of FTS-Text-MoE: text, the network, calibration, and the saved model."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from dualcast.display import terminal_frame
from dualcast.distributed import Team
from dualcast.moe.checkpoint import MoeCheckpoint
from dualcast.moe.network import Network
from dualcast.moe.text import Embedder
from dualcast.train import loop
from dualcast.train.corpus import Corpus
from dualcast.train.moe.card import head_table, model_card
from dualcast.train.moe.estimate import describe
from dualcast.train.moe.examples import Examples, annotate
from dualcast.train.moe.fitting import Trial
from dualcast.train.moe.stage import Keeper, moe_stage
from dualcast.train.output import new_accelerator, training_folder
from dualcast.train.recipe import MoeRecipe, ScheduleConfig

logger = logging.getLogger("dualcast")


def train_moe(
    recipe: MoeRecipe,
    data: Mapping[str, pd.DataFrame],
    news: Mapping[str, pd.DataFrame],
    output: Path,
    *,
    resume: bool = False,
    progress: bool = True,
) -> None:
    """Train on named price frames. `news` has the items of those sets that have any."""
    accelerator, corpus = new_accelerator(), Corpus(data, recipe.data)
    team, device, seen = Team.current(), accelerator.device, corpus.provenance
    logger.info(
        "%d series; training to %s, validation to %s", len(seen.series), seen.train_end, seen.validation_end
    )
    with training_folder(output, recipe, corpus, news, accelerator, resume) as state:
        text = recipe.moe.text

        def embed(summaries: list[str]) -> np.ndarray:
            nonlocal text
            if summaries:
                logger.info("%s items are kept for their bars", f"{len(summaries):,}")
                text = team.first(Embedder(text, device).pinned)
            return team.first(lambda: Embedder(text, device)(summaries, progress))

        examples = Examples(recipe, corpus, annotate(corpus, news, text), embed)
        if news and recipe.text_share and not examples.has_text:
            logger.warning("no news matches a series in the training dates, so the model reads prices only")
        held_out = examples.held_out()

        torch.manual_seed(recipe.seed)
        config = replace(recipe.moe, text=text, reads_news=examples.has_text, provenance=seen)
        keeper = Keeper(Network(config).to(device), held_out)
        loop.run(moe_stage(keeper, examples, accelerator), accelerator, state / "moe.safetensors", progress)
        team.first(lambda: _finish(keeper, recipe.schedule, corpus, output))


def describe_moe(
    recipe: MoeRecipe, data: Mapping[str, pd.DataFrame], news: Mapping[str, pd.DataFrame]
) -> str:
    """What a run would train on and need. Nothing is downloaded or written."""
    corpus = Corpus(data, recipe.data)
    return describe(recipe, corpus, annotate(corpus, news, recipe.moe.text))


def _finish(keeper: Keeper, schedule: ScheduleConfig, corpus: Corpus, output: Path) -> None:
    keeper.review()  # A run that resumed after its last step has had none.
    network, held_out = keeper.best, keeper.held_out
    trial = Trial.of(network, held_out)
    calibration = trial.calibration(math.ceil(schedule.steps / schedule.validate_every))
    heads = head_table(trial.gains(), calibration.weights, network.config.reads_news)
    card = model_card(network.config, corpus, heads, len(held_out.examples))
    MoeCheckpoint(network, calibration, card).write(output)
    logger.info("%s\nSaved: the share of no change's squared error, in validation.", terminal_frame(heads))
    if not calibration.weights.any():
        logger.info("no head beat no change detectably, so the median will be the last price")
    logger.info("wrote %s", output)
