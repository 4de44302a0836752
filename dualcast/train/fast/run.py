"""The fast path's stages in turn, then its validation."""

import copy
import logging
from dataclasses import replace

import torch

from dualcast.config import ModelConfig
from dualcast.decode.runners import make_runner
from dualcast.display import terminal_frame
from dualcast.model.backbone import first_layers
from dualcast.model.checkpoint import Checkpoint
from dualcast.model.vocabulary import Vocabulary
from dualcast.ops.linear_int8 import in_int8
from dualcast.pipeline.dualcast import DualCast
from dualcast.tokenizer import Tokenizer
from dualcast.train.card import model_card
from dualcast.train.corpus import VALIDATION_PATCHES
from dualcast.train.fast.network import FastNetwork
from dualcast.train.fast.stages import embeddings_stage, heads_stage, new_network
from dualcast.train.fast.validation import fine_tuning_report, price_scores, validation_table
from dualcast.train.job import Job

INT8_TOLERANCE = 0.001
"""The largest relative change of pinball loss at which int8 may be a model's default."""

logger = logging.getLogger("dualcast")


def fast_checkpoint(
    job: Job, config: ModelConfig, tokenizer: Tokenizer, start: Checkpoint | None
) -> Checkpoint:
    """Train from nothing or from `start`, and write the validation scores into the card."""
    corpus, count = job.corpus, job.recipe.report_windows
    checkpoint = Checkpoint(config, tokenizer.cpu(), _train(job, tokenizer, start))
    model, note = _choose_precision(job, checkpoint)
    table = validation_table(model, corpus, count, job.world)
    logger.info("%s\nIn brackets: unigrams, or no change. %s", terminal_frame(table), note)
    gain = None
    if start is not None:
        gain = fine_tuning_report(model, job.model(start, model.precision), corpus, count, job.world)
    card = model_card(config, corpus, tokenizer.report(corpus.validation_patches()), table, note, gain)
    return replace(checkpoint, config=replace(config, int8=model.precision == "int8"), card=card)


def _train(job: Job, tokenizer: Tokenizer, start: Checkpoint | None) -> Vocabulary:
    recipe, corpus, depth = job.recipe, job.corpus, job.recipe.model.exit_layer
    body = job.prepared(first_layers(job.backbone, depth))
    if job.device.type == "cpu":
        body.set_attn_implementation("eager")  # A quarter faster than SDPA on sequences this short.
    if start is None:
        network = new_network(recipe, corpus, tokenizer, body)
    else:
        vocabulary = copy.deepcopy(start.vocabulary).requires_grad_(True)
        network = FastNetwork(body, vocabulary.to(job.device), job.frozen.start)
    # Training would only undo the shrinking of the drift, so that comes afterwards.
    network.vocabulary.config = replace(recipe.model.vocabulary, drift_weight=1.0)
    if job.int8 and body.dtype == torch.float32:
        in_int8(body)
    job.run(embeddings_stage(recipe, corpus, tokenizer, network, job.accelerator))
    if schedule := recipe.fast.heads:
        longest = max(recipe.fast.window_patches, recipe.model.sampling.context_patches + VALIDATION_PATCHES)
        runner = make_runner(job.frozen, depth, 1 + longest * network.vocabulary.positions, job.int8)
        job.run(heads_stage(recipe, schedule, corpus, tokenizer, network, runner))
    network.vocabulary.config = recipe.model.vocabulary
    return network.vocabulary.requires_grad_(False)


def _choose_precision(job: Job, checkpoint: Checkpoint) -> tuple[DualCast, str]:
    """The model as it will run by default, and a sentence on whether that is int8."""
    full = job.model(checkpoint)
    if not full.backbone.takes_int8:
        return full, "int8 was not checked, so it is not the default."
    int8 = DualCast(checkpoint, full.backbone, int8=True)
    windows = job.corpus.trials(job.corpus.mixed_origins(job.recipe.int8_windows), full.context)
    narrow, wide = (
        price_scores(model, windows, job.world, f"int8 check: {name}").pinball.mean()
        for name, model in (("int8", int8), ("full", full))
    )
    change = float(narrow / max(wide, 1e-12) - 1)
    passed = abs(change) < INT8_TOLERANCE
    verdict = "so it is the default on a CPU that gains from it" if passed else "so it is not the default"
    return (
        int8 if passed else full,
        f"int8 moves the pinball loss by {change:+.3%} on {len(windows)} windows, {verdict}.",
    )
