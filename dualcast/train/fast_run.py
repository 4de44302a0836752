"""The fast path's stages in turn, then its validation."""

import copy
import logging
from contextlib import nullcontext
from dataclasses import replace

import torch

from dualcast.config import ModelConfig
from dualcast.decode.runners import make_runner, takes_int8
from dualcast.decode.trajectories import Decoder
from dualcast.display import terminal_frame
from dualcast.grammar import TOKENS_PER_PATCH
from dualcast.model.adapter import twin
from dualcast.model.backbone import start_embedding
from dualcast.model.checkpoint import Checkpoint
from dualcast.model.fast import FastModel
from dualcast.model.vocabulary import Vocabulary
from dualcast.ops.decoder_int8 import gains_from_int8, int8_linears
from dualcast.pipeline.dualcast import DualCast
from dualcast.tokenizer import Tokenizer
from dualcast.train import fast
from dualcast.train.card import model_card
from dualcast.train.corpus import VALIDATION_PATCHES
from dualcast.train.gain import fine_tuning_report
from dualcast.train.heads import heads_stage
from dualcast.train.job import Job
from dualcast.train.validation import INT8_TOLERANCE, price_scores, validation_table

logger = logging.getLogger("dualcast")


def fast_checkpoint(
    job: Job, config: ModelConfig, tokenizer: Tokenizer, start: Checkpoint | None
) -> Checkpoint:
    """Train from nothing or from `start`, and write the validation scores into the card."""
    corpus, count = job.corpus, job.recipe.report_windows
    checkpoint = Checkpoint(config, tokenizer.cpu(), _train(job, tokenizer, start))
    logger.info("scoring the validation windows, which takes minutes on a CPU")
    model, note = _choose_precision(job, checkpoint)
    table = validation_table(model, corpus, count, job.team)
    logger.info("%s\nIn brackets: unigrams, or no change. %s", terminal_frame(table), note)
    gain = None
    if start is not None:
        gain = fine_tuning_report(model, job.model(start, model.precision), corpus, count, job.team)
    card = model_card(config, corpus, tokenizer.report(corpus.validation_patches()), table, note, gain)
    return replace(checkpoint, config=replace(config, int8=model.precision == "int8"), card=card)


def _train(job: Job, tokenizer: Tokenizer, start: Checkpoint | None) -> Vocabulary:
    recipe, corpus, accelerator, body = (
        job.recipe,
        job.corpus,
        job.accelerator,
        job.prepared(twin(job.backbone)),
    )
    if job.device.type == "cpu":
        body.set_attn_implementation("eager")  # A quarter faster than SDPA on sequences this short.
    if start is None:
        model = fast.new_model(recipe, corpus, tokenizer, body)
    else:
        vocabulary = copy.deepcopy(start.vocabulary).requires_grad_(True)
        model = FastModel(body, vocabulary.to(job.device), start_embedding(body))
    # Training would only undo the shrinking of the drift, so that comes afterwards.
    model.vocabulary.config = replace(recipe.model.vocabulary, drift_weight=1.0)
    int8 = takes_int8(body) and gains_from_int8(job.device)
    with int8_linears(body) if int8 and body.dtype == torch.float32 else nullcontext():
        job.run(fast.embeddings_stage(recipe, corpus, tokenizer, model, accelerator))
    if schedule := recipe.fast.heads:
        longest = max(recipe.fast.window_patches, recipe.model.sampling.context_patches + VALIDATION_PATCHES)
        decoder = Decoder(
            make_runner(job.backbone, 1 + longest * TOKENS_PER_PATCH, int8), model.vocabulary, model.start
        )
        job.run(heads_stage(job, schedule, tokenizer, model.vocabulary, decoder))
    model.vocabulary.config = recipe.model.vocabulary
    return model.vocabulary.requires_grad_(False)


def _choose_precision(job: Job, checkpoint: Checkpoint) -> tuple[DualCast, str]:
    """The model as it will run by default, and a sentence on whether that is int8."""
    full = job.model(checkpoint)
    if not takes_int8(full.backbone):
        return full, "int8 was not checked, so it is not the default."
    int8 = DualCast(checkpoint, full.backbone, int8=True)
    windows = job.corpus.mixed_validation_windows(
        job.recipe.int8_windows, checkpoint.config.sampling.context_patches
    )
    change = (
        price_scores(int8, windows, job.team).pinball
        / max(price_scores(full, windows, job.team).pinball, 1e-12)
        - 1
    )
    passed = abs(change) < INT8_TOLERANCE
    verdict = "so it is the default on a CPU that gains from it" if passed else "so it is not the default"
    return (
        int8 if passed else full,
        f"int8 moves the pinball loss by {change:+.3%} on {len(windows)} windows, {verdict}.",
    )
