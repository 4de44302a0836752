"""One step of each stage at Qwen3-8B's shape, on one GPU's share of a batch; flash-attn against SDPA."""

import copy
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch

from bench import models
from bench.harness import OURS
from dualcast.data import as_news
from dualcast.distributed import ALONE, new_accelerator
from dualcast.grammar import TOKENS_PER_PATCH
from dualcast.model.adapter import with_lora
from dualcast.model.backbone import first_layers, twin
from dualcast.paper.policy import FORECAST_TOKENS, Scorer
from dualcast.train import job, loop
from dualcast.train.corpus import Corpus
from dualcast.train.fast import stages
from dualcast.train.recipe import load_recipe
from dualcast.train.slow.examples import ExampleBuilder
from dualcast.train.slow.grpo import grpo_stage
from dualcast.train.slow.sft import sft_stage
from dualcast.train.slow.windows import NewsWindows

TABLE = "qwen3"
GPUS = 8


@pytest.fixture(scope="module")
def model(settings):
    if models.uses_mini(settings):
        pytest.skip("needs a GPU")
    return models.load(settings, held_acceptance=True, slow=True)


def one_share_of(name, settings):
    whole = load_recipe(name)

    def share(schedule):
        return replace(schedule, batch=settings.size(schedule.batch // GPUS, toy=2))

    return replace(
        whole,
        fast=replace(whole.fast, embeddings=share(whole.fast.embeddings), validation_windows=1),
        sft=replace(whole.sft, schedule=share(whole.sft.schedule)),
        grpo=replace(whole.grpo, schedule=share(whole.grpo.schedule), group=settings.size(8, toy=2)),
    )


@pytest.fixture(scope="module")
def recipe(settings):
    return one_share_of("qwen3-8b", settings)


def corpus_for(recipe):
    days = pd.bdate_range("2018-01-01", periods=800)
    prices = pd.DataFrame({"item_id": "a", "timestamp": days, "close": models.histories(1, len(days))[0]})
    return Corpus({"simulated": prices}, recipe.data, recipe.model.sampling)


@pytest.fixture(scope="module")
def examples(model, recipe, tmp_path_factory):
    """Two batches, with news of varied lengths up to the budget, and the longest rationale."""
    corpus = corpus_for(recipe)
    days = corpus.sets["simulated"][0].stamps.repeat(2)
    texts = [f"{n} " * (1 + n // 2 % 16) for n in range(len(days))]
    news = as_news(pd.DataFrame({"timestamp": days, "text": texts}))
    windows = NewsWindows(corpus, {"simulated": news}, 5, None)
    rows = windows.training.tail(2 * recipe.sft.schedule.batch)
    built = ExampleBuilder(model, windows, 0, ALONE).build(rows, tmp_path_factory.mktemp("examples"))
    return [example._replace(rationale=np.arange(model.writer.config.rationale_tokens)) for example in built]


def scorer(model, recipe, masked):
    text_weight = model.backbone.text_head[0]
    adapter = copy.deepcopy(model.checkpoint.adapters["sft"].adapter).to(text_weight.device)
    body = job.prepare(with_lora(model.backbone.model, adapter), recipe.compute, masked)
    return Scorer(model.writer.language, body, adapter, text_weight)


def time_step(bench, name, stage, tokens):
    """The second step, whose batch is not that of the first."""
    optimiser, before = loop.new_optimiser(stage), [p.detach().clone() for p in stage.trained.parameters()]
    on_gpu = bench.device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    work = f"One {stage.name} step, `{name}`, batch {stage.schedule.batch}"
    loop.take_step(stage, optimiser, 0, ALONE)
    step = partial(loop.take_step, stage, optimiser, 1, ALONE)
    loss = bench.time(work, OURS, step, items=(tokens, "tokens"), rounds=1, warm_up=False)
    if on_gpu:
        bench.note(GB_at_peak=torch.cuda.max_memory_allocated() / 1e9)
    assert np.isfinite(loss)
    assert not all(map(torch.equal, before, stage.trained.parameters()))


@pytest.mark.parametrize("name", models.RECIPES)
def test_fast_step(bench, model, name):
    recipe, tokenizer = one_share_of(name, bench), model.checkpoint.tokenizer
    body = first_layers(model.backbone.model, bench.size(recipe.model.exit_layer, toy=None))
    corpus = corpus_for(recipe)
    with patch.object(stages, "_FREQUENCY_PATCHES_PER_CODE", 1):  # Counting tokens is no part of a step.
        network = stages.new_network(recipe, corpus, tokenizer, job.prepare(body, recipe.compute))
    stage = stages.embeddings_stage(recipe, corpus, tokenizer, network, new_accelerator())
    time_step(bench, name, stage, stage.schedule.batch * recipe.fast.window_patches * TOKENS_PER_PATCH)


def test_sft_step(bench, model, recipe, examples):
    policy = scorer(model, recipe, masked=False)
    stage = sft_stage(recipe.sft, recipe.fast.loss_weights, policy, examples, [], 0, new_accelerator())
    tokens = sum(len(e.prompt) + len(e.rationale) + FORECAST_TOKENS for e in examples) // 2
    time_step(bench, "qwen3-8b", stage, tokens)


def test_grpo_step(bench, model, recipe, examples):
    """With its rollouts. Each token counts once, though it is written, scored and scored by the reference."""
    scorers = [scorer(model, recipe, masked=True) for _ in range(2)]
    stage = grpo_stage(recipe.grpo, model.writer, *scorers, examples, [], 0, new_accelerator())
    reply = model.writer.config.rationale_tokens + FORECAST_TOKENS
    tokens = sum(len(e.prompt) + recipe.grpo.group * reply for e in examples[len(examples) // 2 :])
    time_step(bench, "qwen3-8b", stage, tokens)


def test_flash_attn_agrees_with_sdpa(model, recipe):
    """Through one layer of the full width, forwards and backwards. Depth would only add rounding."""
    table = model.backbone.model.get_input_embeddings().weight
    if job.attention_for("auto", table.device, table.dtype) != job.FLASH:
        pytest.skip("flash-attn is not installed, or cannot run here")
    inputs, results = torch.randn(2, 300, table.shape[1]).to(table).requires_grad_(), []
    for attention in ("flash-attn", "sdpa"):
        body = twin(model.backbone.model)
        body.layers = body.layers[:1]
        states = job.prepare(body, replace(recipe.compute, attention=attention))(
            inputs_embeds=inputs, use_cache=False
        )[0]
        results.append((states.float(), torch.autograd.grad(states[..., ::2].sum(), inputs)[0].float()))
    for flash, plain in zip(*results, strict=True):
        assert (flash - plain).norm() < 0.02 * plain.norm()
