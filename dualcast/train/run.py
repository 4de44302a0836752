"""A whole training run: the tokenizer, the fast path, SFT and GRPO, each saved as it ends."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch
from accelerate import Accelerator

from dualcast.distributed import World, new_accelerator
from dualcast.files import atomic_files, atomic_path
from dualcast.model.backbone import load_backbone, pinned, training_dtype
from dualcast.model.checkpoint import Checkpoint, holds_model
from dualcast.tokenizer import Tokenizer
from dualcast.train.card import fine_tuning_in
from dualcast.train.fast.run import fast_checkpoint
from dualcast.train.job import Job, attention_for
from dualcast.train.loop import without_cudnn
from dualcast.train.output import first_stage_in, training_folder
from dualcast.train.plan import Plan, make_plan
from dualcast.train.progress import Watch, is_shown, watched_by
from dualcast.train.recipe import Recipe
from dualcast.train.slow.run import SlowRun

logger = logging.getLogger("dualcast")


def train(
    recipe: Recipe,
    data: Mapping[str, pd.DataFrame],
    output: Path,
    *,
    news: Mapping[str, pd.DataFrame] | None = None,
    events: Mapping[str, pd.DataFrame] | None = None,
    start: Checkpoint | None = None,
    stages: Sequence[str] = (),
    resume: bool = False,
    progress: bool = True,
) -> None:
    """Train on named price frames, and on the news and events of those sets that have any.

    The run ends after the last of `stages`, and goes on from what `output` holds. Stages before the first are
    taken from the checkpoint `start`, if there is one.
    """
    accelerator, news = new_accelerator(), news or {}
    logger.info("checking the prices%s", " and matching the news" * bool(news))
    began = World.current().first(lambda: first_stage_in(output))
    plan = make_plan(recipe, data, news, start, stages, began, events)
    with watched_by(Watch(progress)):
        carry_out(plan, news, output, accelerator, goes_on=resume or bool(stages))


@without_cudnn()
def carry_out(
    plan: Plan, news: Mapping[str, pd.DataFrame], output: Path, accelerator: Accelerator, goes_on: bool
) -> None:
    world, device, recipe, corpus = World.current(), accelerator.device, plan.recipe, plan.corpus
    start, seen = plan.start, corpus.provenance
    logger.info(
        "%d series; training to %s, validation to %s", len(seen.series), seen.train_end, seen.validation_end
    )
    for note in plan.notes:
        logger.warning("%s", note)
    dtype = training_dtype(device, recipe.compute.bfloat16)
    attention_for(recipe.compute.attention, device, dtype)

    with training_folder(
        output,
        recipe,
        corpus,
        news,
        accelerator,
        goes_on,
        start=start,
        finishes=plan.finishes,
        first_stage=plan.stages[0] if start else None,
    ) as state:
        if plan.stages == ["tokenizer"]:
            _tokenizer(plan, output, device)
            return
        # Before the first long step, so that a backbone that cannot be had costs nothing.
        backbone = load_backbone(recipe.model, device, dtype)
        job = Job(
            replace(recipe, model=pinned(recipe.model, backbone)),
            corpus,
            backbone,
            accelerator,
            state,
        )
        checkpoint = _fast_path(plan, job, output)
        if plan.windows is not None and (
            slow := [stage for stage in plan.stages if stage in ("sft", "grpo")]
        ):
            fitted = start.adapters["sft"].blend if start and plan.adapter else None
            model = job.model(checkpoint, "int8" if recipe.compute.int8 and job.int8 else "auto")
            checkpoint = SlowRun(job, model, plan.windows).train(slow, plan.adapter, fitted)
        world.first(lambda: _publish(checkpoint, output))
    logger.info("wrote %s", output)
    if start and "fast" in plan.stages:
        logger.info("%s", fine_tuning_in(checkpoint.card))


def _publish(checkpoint: Checkpoint, output: Path) -> None:
    """Asking again for an earlier stage must not undo a later one."""
    if not holds_model(output) or len(Checkpoint.load(output).adapters) < len(checkpoint.adapters):
        with atomic_files(output) as scratch:
            checkpoint.write(scratch)


def _tokenizer(plan: Plan, output: Path, device: torch.device) -> Tokenizer:
    recipe, world = plan.recipe, World.current()
    if not world.first((output / "tokenizer.json").exists):
        patches = plan.corpus.training_patches(recipe.tokenizer_patches, recipe.seed)
        fitted = Tokenizer.fit(patches, recipe.tokenizer, device=device, progress=is_shown(), world=world)
        world.first(lambda: fitted.save(output))
        logger.info("%s", fitted.report(plan.corpus.validation_patches()))
    return world.first(lambda: Tokenizer.load(output))


def _fast_path(plan: Plan, job: Job, output: Path) -> Checkpoint:
    """The model without adapters. Once trained and validated, it is kept among the run's state."""
    kept, start, world = job.state / "fast", plan.start, job.world
    config = replace(job.recipe.model, provenance=plan.provenance)
    if not world.first(lambda: holds_model(kept)):
        if start and "fast" not in plan.stages:
            name = config.name if start.adapters else start.config.name  # First adapters complete a model.
            return replace(
                start,
                config=replace(config, name=name, int8=start.config.int8 and not config.bits),
                adapters={},
            )
        tokenizer = start.tokenizer if start else _tokenizer(plan, output, job.device)
        checkpoint = fast_checkpoint(job, config, tokenizer, start)

        def keep() -> None:
            with atomic_path(kept) as scratch:
                checkpoint.write(scratch)

        world.first(keep)
    return world.first(lambda: Checkpoint.load(kept))
