"""How long a run will take on this machine, from a trial of a few steps of each phase."""

import json
import logging
import math
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from huggingface_hub import try_to_load_from_cache

from dualcast.distributed import ALONE, is_launched, new_accelerator
from dualcast.errors import DualcastError
from dualcast.moe.network import Network
from dualcast.moe.text import Embedder
from dualcast.tokenizer import Tokenizer
from dualcast.train import loop
from dualcast.train.corpus import Corpus
from dualcast.train.moe.examples import Annotated, Examples, model_of
from dualcast.train.moe.fitting import BestTracker, moe_stage
from dualcast.train.plan import Plan
from dualcast.train.progress import Watch, watched_by
from dualcast.train.recipe import GrpoConfig, MoeRecipe, Recipe, ScheduleConfig, SftConfig
from dualcast.train.run import carry_out

Slow = TypeVar("Slow", SftConfig, GrpoConfig)

_STEPS = 3
_TOKENIZER_STEPS = 10, 60
"""The difference of two fits leaves out what each takes to start."""
_TEXTS = 64
_LAUNCHED = "time: run this without the launcher to have it measured"


def is_at_hand(name: str, revision: str | None) -> bool:
    """Whether a model's weights are in a folder, or whole in the Hub's cache."""
    if Path(name).is_absolute() or Path(name).is_dir():
        return any(Path(name).rglob("*.safetensors"))

    def cached(file: str) -> str | None:
        return (
            found if isinstance(found := try_to_load_from_cache(name, file, revision=revision), str) else None
        )

    index = cached("model.safetensors.index.json")
    files = json.loads(Path(index).read_bytes())["weight_map"].values() if index else ["model.safetensors"]
    return all(map(cached, set(files)))


def duration_of(plan: Plan, news: Mapping[str, pd.DataFrame]) -> str:
    """A sentence for a dry run. The trial is the run itself, cut to a few steps and windows."""
    if is_launched():
        return _LAUNCHED
    recipe, accelerator = plan.recipe, new_accelerator()
    if not is_at_hand(recipe.model.backbone, recipe.model.revision):
        return "time: not measured, since the backbone's weights are not on this machine"
    # Where a window takes a CPU the whole backbone and a token at a time, even a few take seconds.
    dear = accelerator.device.type == "cpu" and not recipe.model.slow.reader
    watch = Watch(most=4 if dear else None)
    trial = replace(plan, recipe=_cut_down(recipe, 8 if dear else 128))
    try:
        with tempfile.TemporaryDirectory() as folder, watched_by(watch), _silenced():
            carry_out(trial, news, Path(folder), accelerator, goes_on=False)
    except DualcastError as error:
        return f"time: not measured, since a short trial failed: {error}"
    seconds = {
        stage: sum(count * watch.pace.get(label, 0) for label, count in work.items())
        for stage, work in _work(plan).items()
    }
    if "tokenizer" in plan.stages:
        seconds["tokenizer"] = _tokenizer_seconds(plan, accelerator.device)
    return _sentence({stage: seconds[stage] for stage in plan.stages})


def _cut_down(recipe: Recipe, windows: int) -> Recipe:
    def few(schedule: ScheduleConfig) -> ScheduleConfig:
        batch = min(schedule.batch, max(schedule.at_once(1), windows // 4))
        return replace(schedule, steps=_STEPS, batch=batch, validate_every=_STEPS, checkpoint_every=_STEPS)

    def slow(config: Slow | None, **counts: Any) -> Slow | None:
        return config and replace(config, schedule=few(config.schedule), **counts)

    fast, tokenizer = recipe.fast, recipe.tokenizer
    return replace(
        recipe,
        tokenizer=replace(tokenizer, steps=_STEPS),
        tokenizer_patches=min(recipe.tokenizer_patches, _STEPS * tokenizer.batch),
        fast=replace(
            fast,
            embeddings=few(fast.embeddings),
            heads=fast.heads and few(fast.heads),
            head_windows=windows,
            validation_windows=windows,
        ),
        sft=slow(recipe.sft, examples=windows, passes=10**6),
        grpo=slow(recipe.grpo, prompts=windows),
        report_windows=windows,
        int8_windows=windows,
        news_windows=windows,
    )


def _work(plan: Plan) -> dict[str, dict[str, float]]:
    """For each stage, the items of each of its phases, by the label of that phase's bar."""
    recipe, corpus, fast = plan.recipe, plan.corpus, plan.recipe.fast

    def items(schedule: ScheduleConfig | None) -> int:
        return schedule.steps * schedule.batch if schedule else 0

    scored = sum(min(recipe.report_windows, corpus.window_counts(name, 2)[1]) for name in corpus.sets)
    work: dict[str, dict[str, float]] = {
        "fast": {
            "embeddings": items(fast.embeddings),
            "states": fast.head_windows,
            "heads": items(fast.heads),
            "int8 check: int8": recipe.int8_windows,
            "int8 check: full": recipe.int8_windows,
            "scoring tokens": scored,
            # A fine-tune is scored again, beside the model that it started from.
            "scoring prices": scored * (3 if plan.start else 1),
        }
    }
    if plan.windows is not None and (sft := recipe.sft):
        known, held = len(plan.windows.training), min(recipe.news_windows, len(plan.windows.validation))
        examples = min(sft.examples, known, math.inf if recipe.model.slow.reader else items(sft.schedule))
        weighed: dict[str, float] = {"weighing": held, "rewarding": held}
        work["sft"] = {
            "sft examples": examples,
            "sft": items(sft.schedule),
            "validation examples": held,
        } | weighed
        if grpo := recipe.grpo:
            prompts = min(grpo.prompts, known, items(grpo.schedule))
            work["grpo"] = {"grpo examples": prompts, "grpo": items(grpo.schedule)} | weighed
    return work


def _tokenizer_seconds(plan: Plan, device: torch.device) -> float:
    recipe, config, times = plan.recipe, plan.recipe.tokenizer, []
    patches = list(plan.corpus.training_patches(_TOKENIZER_STEPS[0] * config.batch, recipe.seed))
    for steps in _TOKENIZER_STEPS:
        began = time.perf_counter()
        Tokenizer.fit(patches, replace(config, steps=steps), device=device, progress=False)
        times.append(time.perf_counter() - began)
    each = max(times[1] - times[0], 0) / (_TOKENIZER_STEPS[1] - _TOKENIZER_STEPS[0])
    return times[0] + each * max(config.steps, recipe.tokenizer_patches / config.batch)


def duration_of_moe(recipe: MoeRecipe, corpus: Corpus, annotated: Sequence[Annotated]) -> str:
    """The same for FTS-Text-MoE, whose steps take no longer with real embeddings than with blank ones."""
    if is_launched():
        return _LAUNCHED
    accelerator, schedule, text, watch = new_accelerator(), recipe.schedule, recipe.moe.text, Watch(most=8)
    trial = replace(recipe, validation_windows=8, schedule=replace(schedule, batch=schedule.at_once(1)))
    examples = Examples(
        trial, corpus, annotated, lambda texts: np.zeros((len(texts), text.width), np.float16)
    )
    network = Network(replace(model_of(recipe), reads_news=examples.has_text)).to(accelerator.device)
    stage = moe_stage(BestTracker(network, examples.held_out()), examples, accelerator)
    optimiser = loop.new_optimiser(stage)
    with watched_by(watch):
        for step in range(_STEPS):
            with watch.timing("moe", trial.schedule.batch):
                loop.take_step(stage, optimiser, step, ALONE)
        stage.validate()
    # With text there are twice the windows, and most are read with it and without.
    checked = math.ceil(schedule.steps / schedule.validate_every) * recipe.validation_windows
    seconds = {
        "training": watch.pace["moe"] * schedule.steps * schedule.batch,
        "validation": watch.pace["validating"] * checked * (3 if examples.has_text else 1),
    }
    summaries = [summary for own in examples.annotated for summary in own.summaries]
    if summaries and not is_at_hand(text.encoder, text.revision):
        return f"{_sentence(seconds)}, besides embedding, whose weights are not on this machine"
    if summaries:
        encoder, some = Embedder(text, accelerator.device).encoder, summaries[:: -(-len(summaries) // _TEXTS)]
        with watch.timing("embedding", len(some)):
            encoder.encode(some, show_progress_bar=False)
        seconds = {"embedding, if none is cached": watch.pace["embedding"] * len(summaries)} | seconds
    return _sentence(seconds)


@contextmanager
def _silenced() -> Iterator[None]:
    """A trial's scores mean nothing."""
    logger = logging.getLogger("dualcast")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _sentence(seconds: Mapping[str, float]) -> str:
    parts = ", ".join(f"{name} {_span(own)}" for name, own in seconds.items())
    return (
        f"estimated time in one process, from a few measured steps: {_span(sum(seconds.values()))} ({parts})"
    )


def _span(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
