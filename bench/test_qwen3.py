"""Whole forecasts with both recipes at Qwen3-8B's shape, against their targets for an H100.

No two calls have the same prompt, and lengths vary, so a graph that is captured again shows in the times.
"""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional as F

from bench import models
from bench.harness import OURS
from bench.test_forecast import long_frame
from bench.test_head import replayed
from dualcast.paper.writer import Writer


@pytest.fixture(autouse=True)
def _needs_a_gpu(settings):
    if models.uses_mini(settings):
        pytest.skip("needs a GPU")


def requests(model, calls, series, with_news=False):
    """Each call's arguments. Histories have from half the context to all of it, and 1 to 12 headlines."""
    random, longest = np.random.default_rng(0), model.config.sampling.context_patches * 16 + 1
    for closes in np.split(models.histories(calls * series, longest), calls):
        prices = long_frame(closes)
        dropped = random.integers(longest // 2, size=series).repeat(longest)
        prices = prices[np.tile(np.arange(longest), series) >= dropped]
        ids = prices["item_id"].unique().repeat(random.integers(1, 13, series))
        texts = [
            f"Acme raises its outlook as {n} orders climb" for n in random.integers(10**6, size=len(ids))
        ]
        news = pd.DataFrame({"item_id": ids, "timestamp": "2025-12-30", "text": texts})
        yield {"prices": prices, "news": news if with_news else None}


def time_forecasts(bench, model, work, rounds, series, with_news=False):
    """After a third as many calls to warm up. Returns the last forecast."""
    rounds = bench.size(rounds, toy=1)
    queue = iter(list(requests(model, rounds + -(-rounds // 3), series, with_news)))

    def forecast():
        return model.forecast(horizon=models.HORIZON, jumps="keep", progress=False, **next(queue))

    for _ in range(-(-rounds // 3)):
        forecast()
    with models.captures() as captured:
        result = bench.time(work, OURS, forecast, items=(series, "series"), rounds=rounds, warm_up=False)
    bench.note(slowest_ms=1e3 * bench.benchmark.stats.stats.max, graphs_captured=len(captured))
    assert len(result.quantiles) == series and np.isfinite(result.quantiles).all()
    return result


@pytest.mark.parametrize(("recipe", "target_ms"), list(zip(models.RECIPES, (42, 4), strict=True)))
def test_one_forecast(bench, recipe, target_ms):
    time_forecasts(bench, models.load(bench, recipe), f"Default forecast of {recipe}, one series", 60, 1)
    bench.aim(target_ms / 1e3, f"{target_ms} ms")


@pytest.mark.parametrize("recipe", models.RECIPES)
def test_one_revision(bench, recipe, monkeypatch):
    """With the fast path, the prompt and the final quantiles, and the paper's length of rationale."""
    model, lengths, write = models.load(bench, recipe, slow=True), set(), Writer.write

    def watched(*arguments, **options):
        written = write(*arguments, **options)
        lengths.update(len(own.reply.rationale) for own in written)
        return written

    monkeypatch.setattr(Writer, "write", watched)
    forecast = time_forecasts(bench, model, f"Slow path of {recipe}, one series", 7, 1, with_news=True)
    bench.note(rationale_tokens=model.config.slow.rationale_tokens)
    bench.aim(1.1, "1.1 s")
    assert len(forecast.revisions) == 1 and lengths == {model.config.slow.rationale_tokens}


@pytest.mark.parametrize(("recipe", "series"), list(zip(models.RECIPES[::-1], (2048, 256), strict=True)))
def test_many_forecasts(bench, recipe, series):
    count = bench.size(series, toy=3)
    time_forecasts(
        bench, models.load(bench, recipe), f"Default forecast of {recipe}, {count:,} series", 3, count
    )
    if recipe == "qwen3-8b-fast":
        bench.aim(count / 5000, "5,000 series a second")


def test_many_revisions(bench):
    model, count = models.load(bench, slow=True), bench.size(50, toy=2)
    forecast = time_forecasts(
        bench, model, f"Slow path of qwen3-8b, {count} series", 1, count, with_news=True
    )
    assert len(forecast.revisions) == count


@pytest.mark.parametrize("contender", [OURS, "cuBLAS"])
@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize("name", ["qkv", "out", "gate_up", "down"])
def test_projection(bench, name, rows, contender):
    """One projection of every layer in a graph, so that its weights come from memory. For tuning its tile."""
    if bench.device.type != "cuda":
        pytest.skip("needs CUDA")
    from dualcast.kernels.decoder_linear import linear

    weights = [
        getattr(layer, name)
        for layer in models.random_backbone(bench.device, bench.toy).weights(None, 1).layers
    ]
    inputs, gated = torch.randn(rows, weights[0].shape[1]).to(weights[0]), name == "gate_up"

    def ours(weight):
        return linear(inputs, weight, gated=gated)[0]

    product = ours if contender == OURS else partial(F.linear, inputs)
    work, step = (
        f"The {name} projections of a step, {rows} rows",
        replayed(lambda: list(map(product, weights))),
    )
    bench.time(work, contender, step, target=1, bytes_moved=sum(own.nbytes for own in weights), rounds=20)
    expected = F.linear(inputs.float(), weights[0].float())
    if gated:
        expected = F.silu(expected[:, : len(weights[0]) // 2]) * expected[:, len(weights[0]) // 2 :]
    assert (ours(weights[0]) - expected).norm() < 0.01 * expected.norm()
