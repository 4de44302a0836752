"""A whole training run of FTS-Text-MoE: text, the network, calibration and the card; or its dry run."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from dualcast.display import terminal_frame
from dualcast.distributed import World, new_accelerator
from dualcast.files import atomic_files
from dualcast.grammar import PATCH
from dualcast.moe.checkpoint import MoeCheckpoint
from dualcast.moe.config import HEADS, MoeConfig
from dualcast.moe.network import Network, parameter_counts
from dualcast.moe.text import Embedder
from dualcast.train import loop
from dualcast.train.card import code, write_up
from dualcast.train.corpus import Corpus
from dualcast.train.duration import duration_of_moe
from dualcast.train.estimate import OPTIMISED_BYTES, dry_run
from dualcast.train.moe.examples import Annotated, Examples, annotate, model_of
from dualcast.train.moe.fitting import BestTracker, moe_stage
from dualcast.train.output import training_folder
from dualcast.train.progress import Watch, watched_by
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
    logger.info("checking the prices%s", " and choosing each bar's news" * bool(news))
    accelerator, corpus = new_accelerator(), Corpus(data, recipe.data)
    world, device, seen = World.current(), accelerator.device, corpus.provenance
    logger.info(
        "%d series; training to %s, validation to %s", len(seen.series), seen.train_end, seen.validation_end
    )
    with (
        watched_by(Watch(progress)),
        training_folder(output, recipe, corpus, news, accelerator, resume) as state,
    ):
        text = recipe.moe.text

        def embed(summaries: list[str]) -> np.ndarray:
            nonlocal text
            if summaries:
                logger.info("%s items are kept for their bars", f"{len(summaries):,}")
                text = world.first(Embedder(text, device).pinned)
            return world.first(lambda: Embedder(text, device)(summaries, progress))

        examples = Examples(recipe, corpus, annotate(corpus, news, recipe), embed)
        if news and recipe.text_share and not examples.has_text:
            logger.warning("no news matches a series in the training dates, so the model reads prices only")
        held_out = examples.held_out()

        torch.manual_seed(recipe.seed)
        config = replace(model_of(recipe), text=text, reads_news=examples.has_text, provenance=seen)
        tracker = BestTracker(Network(config).to(device), held_out)
        loop.run(moe_stage(tracker, examples, accelerator), accelerator, state / "moe.safetensors")
        world.first(lambda: _finish(tracker, recipe.schedule, corpus, output))


def _finish(tracker: BestTracker, schedule: ScheduleConfig, corpus: Corpus, output: Path) -> None:
    if not tracker.is_reviewed:  # The run resumed after its last step.
        tracker.review()
    network, held_out, validation = tracker.best, tracker.held_out, tracker.validation()
    calibration = validation.calibration(math.ceil(schedule.steps / schedule.validate_every))
    heads = _head_table(validation.gains(), calibration.weights, network.config.reads_news)
    card = _card(network.config, corpus, heads, len(held_out.examples))
    with atomic_files(output) as scratch:
        MoeCheckpoint(network, calibration, card).write(scratch)
    logger.info("%s\nSaved: the share of no change's squared error, in validation.", terminal_frame(heads))
    if not calibration.weights.any():
        logger.info("no head beat no change detectably, so the median will be the last price")
    logger.info("wrote %s", output)


def _head_table(gains: np.ndarray, weights: np.ndarray, with_text: bool) -> pd.DataFrame:
    """From `Validation.gains` and `Calibration.weights`."""
    table = pd.DataFrame({"head": [str(head) for head in HEADS]})
    for row, kind in enumerate(["prices", "text"][: 1 + with_text]):
        table[f"saved with {kind}"] = [f"{gain:+.2f}%" for gain in gains[row]]
        table[f"weight on {kind}"] = [f"{weight:.2f}" for weight in weights[row]]
    return table


def _card(config: MoeConfig, corpus: Corpus, heads: pd.DataFrame, windows: int) -> str:
    total, active = parameter_counts(config)
    text = (
        f"Its text encoder, {code(config.text.encoder, 200)}, is loaded separately under its own licence."
        if config.reads_news
        else "It was trained without text, so it reads prices only."
    )
    if config.reads_news and config.as_of == "open":
        text += " It was trained with the news up to 30 minutes before each session."
    about = (
        f"An FTS-Text-MoE for dualcast: a sparse decoder over prices and text, with {total:,} parameters, "
        f"of which {active:,}\nare active on a bar. {text}"
    )
    return f"""{write_up(config.name, about, corpus, corpus.provenance, ".", heads)}
"Saved" is the share of the no-change forecast's squared error that a head removes before it is weighted, on
{windows:,} overlapping windows that also chose the step to keep. A weight is 0 unless the gain can be told
from noise. Where all are 0, the median is the last price and the model gives only bands.
"""


def describe_moe(
    recipe: MoeRecipe, data: Mapping[str, pd.DataFrame], news: Mapping[str, pd.DataFrame], processes: int = 1
) -> str:
    """What a run would train on and need. Nothing is downloaded or written."""
    config, schedule, corpus = model_of(recipe), recipe.schedule, Corpus(data, recipe.data)
    annotated = annotate(corpus, news, recipe)
    counts = map(_window_counts, annotated)
    windows = [sum(islice(counts, len(members)), np.zeros(4, np.int64)) for members in corpus.sets.values()]
    (total, active), items = parameter_counts(config), sum(len(own.bars) for own in annotated)
    facts = [
        f"trainable parameters: {total:,} ({active:,} active on a bar)",
        f"work: {items:,} items to embed, then {schedule.steps:,} steps of {schedule.batch:,} windows",
    ]
    memory = {
        "weights and optimiser": (OPTIMISED_BYTES + 4) * total,  # With the best weights so far.
        "activations": schedule.at_once(processes) * config.context * activation_bytes(config),
        "embeddings": 2 * items * config.text.width,
    }
    needs = dry_run(corpus, windows, facts, memory, processes)
    return f"{needs}, besides the text encoder\n{duration_of_moe(recipe, corpus, annotated)}"


def activation_bytes(config: MoeConfig) -> int:
    """What the backward pass keeps for one bar, in float32."""
    hidden = config.routed * config.expert_width + config.shared_width
    layer = (13 + 2 * config.routed) * config.width + 4 * hidden
    return 4 * (config.layers * layer + 6 * config.width + 3 * sum(HEADS))


def _window_counts(own: Annotated) -> np.ndarray:
    training, marks = max(own.series.training_bars - 1 - PATCH, 0), own.validation_marks
    return np.array([training, len(marks), len(own.training_origins), marks.sum()])
