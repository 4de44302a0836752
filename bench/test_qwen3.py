"""Whole forecasts with both recipes at Qwen3-8B's shape, against their targets for an H100.

Prompts, dates and lengths vary from call to call, so a graph that is captured again shows in the times.
"""

from itertools import starmap

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional as F

from bench import models
from bench.harness import OURS
from bench.prices import daily_bars
from bench.test_operators import replayed
from dualcast.paper.writer import Writer
from dualcast.runtime.one_pass import OnePassRuntime

TABLE = "qwen3"


@pytest.fixture(autouse=True)
def _needs_a_gpu(settings):
    if models.uses_mini(settings):
        pytest.skip("needs a GPU")


def requests(model, calls, series, with_news=False):
    """Each call's arguments. Histories have from half the context to all of it, and 1 to 12 headlines."""
    random, longest = np.random.default_rng(0), model.config.sampling.context_patches * 16 + 1
    for turn in range(calls):
        prices = daily_bars(series, longest, turn)
        dropped = random.integers(longest // 2, size=series).repeat(longest)
        prices = prices[np.tile(np.arange(longest), series) >= dropped]
        ids = prices["item_id"].unique().repeat(random.integers(1, 13, series))
        texts = [
            f"Acme raises its outlook as {n} orders climb" for n in random.integers(10**6, size=len(ids))
        ]
        news = pd.DataFrame({"item_id": ids, "timestamp": prices["timestamp"].iloc[-2], "text": texts})
        yield {"prices": prices, "news": news if with_news else None}


def time_forecasts(bench, model, work, rounds, series, with_news=False):
    """After a third as many calls to warm up. Returns the last forecast."""
    rounds = bench.size(rounds, toy=1)
    queue = iter(list(requests(model, rounds + -(-rounds // 3), series, with_news)))

    def forecast():
        return model.forecast(horizon=models.HORIZON, jumps="keep", progress=False, **next(queue))

    for _ in range(-(-rounds // 3)):
        forecast()
    items = (series, "series") if series > 1 else None
    with models.captures() as captured:
        result = bench.time(work, OURS, forecast, items=items, rounds=rounds, warm_up=False)
    if captured:
        bench.note(graphs_captured=len(captured))
    assert len(result.quantiles) == series and np.isfinite(result.quantiles).all()
    return result


@pytest.mark.parametrize(("recipe", "target_ms"), list(zip(models.RECIPES, (42, 2), strict=True)))
def test_one_forecast(bench, recipe, target_ms):
    model = models.load(bench, recipe)
    time_forecasts(bench, model, f"Forecast, `{recipe}`, one series", 90, 1)
    assert isinstance(model.runtime, OnePassRuntime) == (recipe == "qwen3-8b-fast")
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
    forecast = time_forecasts(bench, model, f"Slow path, `{recipe}`, one series", 7, 1, with_news=True)
    bench.aim(1.1, "1.1 s")
    assert len(forecast.revisions) == 1 and lengths == {model.config.slow.rationale_tokens}


@pytest.mark.parametrize(("recipe", "series"), list(zip(models.RECIPES[::-1], (2048, 256), strict=True)))
def test_many_forecasts(bench, recipe, series):
    count = bench.size(series, toy=3)
    time_forecasts(bench, models.load(bench, recipe), f"Forecast, `{recipe}`, {count:,} series", 6, count)
    if recipe == "qwen3-8b-fast":
        bench.aim(count / 10_000, "10,000 series a second")


def test_many_revisions(bench):
    model, count = models.load(bench, slow=True), bench.size(50, toy=2)
    forecast = time_forecasts(
        bench, model, f"Slow path, `qwen3-8b`, {count} series", 1, count, with_news=True
    )
    assert len(forecast.revisions) == count


@pytest.mark.parametrize("contender", [OURS, "cuBLAS"])
@pytest.mark.parametrize("rows", [1, 32])
def test_projections(bench, rows, contender):
    """Every layer's in a graph, so that the weights come from memory."""
    if bench.device.type != "cuda":
        pytest.skip("needs CUDA")
    from dualcast.kernels.decoder_linear import linear

    layers = models.random_backbone(bench.device, bench.toy).weights(None, 1).layers
    weights = [
        (getattr(own, name), name == "gate_up")
        for own in layers
        for name in ("qkv", "out", "gate_up", "down")
    ]
    inputs = {own.shape[1]: torch.randn(rows, own.shape[1]).to(own) for own, _ in weights[:4]}

    def ours(weight, gated):
        return linear(inputs[weight.shape[1]], weight, gated=gated)[0]

    def plain(weight, gated):
        return F.linear(inputs[weight.shape[1]], weight)

    step = replayed(lambda: list(starmap(ours if contender == OURS else plain, weights)))
    size = sum(own.nbytes for own, _ in weights)
    bench.time(f"A step's projections, batch {rows}", contender, step, target=1, bytes_moved=size, rounds=20)
    for weight, gated in weights[:4]:
        expected = F.linear(inputs[weight.shape[1]].float(), weight.float())
        if gated:
            expected = F.silu(expected[:, : len(weight) // 2]) * expected[:, len(weight) // 2 :]
        assert (ours(weight, gated) - expected).norm() < 0.01 * expected.norm()
